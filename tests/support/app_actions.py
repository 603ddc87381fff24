"""Operate and read a page that runs in `AppTest`."""

import json


def get_widget(page, label):
    """Return the only input widget with `label`."""
    widgets = (*page.text_input, *page.number_input, *page.selectbox, *page.radio, *page.button_group)
    (widget,) = (widget for widget in widgets if widget.label == label)
    return widget


def set_widgets(page, values_by_label):
    """Set several widgets, and run the page once."""
    for label, value in values_by_label.items():
        get_widget(page, label).set_value(value)
    assert not page.run().exception


def click_button(page, label):
    """Click the first button with `label`, and run the page."""
    next(button for button in page.button if button.label == label).click()
    assert not page.run().exception


def get_page_text(page):
    """Return the page's Markdown, captions and alerts, without Markdown escapes."""
    elements = (*page.markdown, *page.caption, *page.info, *page.warning, *page.error)
    return "\n".join(element.value for element in elements).replace("\\", "")


def get_chart_traces(page):
    """Return each chart's traces, by title."""
    figures = (json.loads(element.value) for element in page.json)
    return {figure["layout"]["title"]["text"]: figure["traces"] for figure in figures}
