"""The commands in the tutorials run as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gmb.storage.paths import RESOURCE_DIRECTORY


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tutorial", "expected_outputs"),
    [
        ("analyst", ["rotterdam.tif", "green.gpkg", "areas.xlsx", "report.html"]),
        ("researcher", ["first/best.safetensors", "study/results.csv"]),
    ],
)
def test_tutorial_commands_succeed(tutorial, expected_outputs, tmp_path):
    page = (RESOURCE_DIRECTORY / "docs" / f"{tutorial}.md").read_text("utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    (tmp_path / "assets").symlink_to(RESOURCE_DIRECTORY / "assets")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(["sh", "-exc", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for name in expected_outputs:
        assert (tmp_path / "runs" / name).stat().st_size > 0
