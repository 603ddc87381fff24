"""The arguments that the map component sends to the browser."""

import json
import re

import pytest
from streamlit.testing.v1 import AppTest

TITLE = "{{ 7 * 7 }} {% raw %} {{'a'}} {# </script> map_div_0 \\{ \"é\" \u2028"


def show_split_map(title):
    from dashboard.components.map_viewer import SplitView, show_scene_map
    from gmb.geo.scene import Scene
    from gmb.rendering.layers import SceneLayer
    from gmb.workspace.workspace import SAMPLE_SCENE_PATH

    with Scene(SAMPLE_SCENE_PATH) as scene:
        split_view = SplitView([], [title, "B"], is_swipe_mode=True)
        show_scene_map("sample", SceneLayer(scene), is_georeferenced=True, split_view=split_view)


@pytest.fixture(scope="module")
def component_arguments():
    page = AppTest.from_function(show_split_map, args=(TITLE,), default_timeout=120).run()
    assert not page.exception
    (component,) = page.get("component_instance")
    return json.loads(component.proto.json_args)


def test_title_with_template_syntax_stays_text(component_arguments):
    script = component_arguments["feature_group"]
    options_literal = re.search(r'JSON\.parse\((".*")\)', script)[1]
    assert json.loads(json.loads(options_literal))["splitView"]["titles"] == [TITLE, "B"]
    assert "</script>" not in script


def test_map_refers_to_no_other_host(component_arguments):
    assert "://" not in json.dumps(component_arguments)
