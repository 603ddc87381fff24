"""Show a table, and offer it for download."""

from typing import Any

import streamlit as st

from gmb.tables import Table

_ROW_HEIGHT = 30


def show_table(table: Table, max_visible_rows: int = 100, **dataframe_options: Any) -> None:
    float_columns = {name for row in table.rows for name, cell in row.items() if isinstance(cell, float)}
    column_config = {name: st.column_config.NumberColumn(format="%.2f") for name in float_columns}
    st.dataframe(
        table.rows,
        hide_index=True,
        column_config=column_config,
        placeholder="",
        height=max_visible_rows * _ROW_HEIGHT + 38 if len(table.rows) > max_visible_rows else "content",
        row_height=_ROW_HEIGHT,
        **dataframe_options,
    )


def show_table_downloads(table: Table, file_stem: str) -> None:
    """Show CSV, Markdown and LaTeX download buttons. Call inside a horizontal container."""
    # Without the byte order mark, Excel decodes UTF-8 with the system's legacy code page.
    exports = {
        "CSV": ("csv", "\ufeff" + table.to_csv()),
        "Markdown": ("md", table.to_markdown()),
        "LaTeX": ("tex", table.drop_columns("note").to_latex()),
    }
    for label, (suffix, text) in exports.items():
        st.download_button(
            label,
            text,
            f"{file_stem}.{suffix}",
            icon=":material/download:",
            on_click="ignore",
            key=f"{file_stem}.{suffix}",
        )
