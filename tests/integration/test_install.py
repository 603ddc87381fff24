"""The package installs and runs outside the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest
from playwright.sync_api import expect

from gmb.storage.paths import RESOURCE_DIRECTORY
from tests.support.browser import launch_chromium, locate_loaded_tiles, run_dashboard
from tests.support.factories import make_image, read_raster, write_raster


def run_command(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, without what git ignores."""
    directory = tmp_path_factory.mktemp("clone")
    listing = run_command("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=RESOURCE_DIRECTORY)
    for name in listing.splitlines():
        if (RESOURCE_DIRECTORY / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(RESOURCE_DIRECTORY / name, directory / name)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit --no-gpg-sign -m all"):
        run_command("git", *command.split(), cwd=directory)
    return directory


def link_dependencies(environment):
    """Share this environment's packages. Nested .pth files are not processed, so the checkout is not importable."""
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return packages


def install_with_pip(requirement, directory):
    environment = directory / "environment"
    venv.create(environment, symlinks=True)  # as `python -m venv` does; a copied interpreter can lose its RPATH
    run_command(
        sys.executable, "-m", "pip", "--python", environment / "bin" / "python", "install", "--no-deps", requirement
    )
    return environment


def install_with_uv_tool(requirement, directory):
    excludes = directory / "excludes.txt"
    excludes.write_text("\n".join(re.findall(r"(?m)^[\w-]+", (RESOURCE_DIRECTORY / "requirements.txt").read_text())))
    variables = {"UV_TOOL_DIR": str(directory / "tools"), "UV_TOOL_BIN_DIR": str(directory / "bin")}
    options = ("--python", sys.executable, "--excludes", excludes)
    run_command(sys.executable, "-m", "uv", "tool", "install", *options, requirement, env=os.environ | variables)
    return directory / "tools" / "gmbformer"


@pytest.fixture(scope="module")
def requirements(clone, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--installer=uv", "--outdir", output_directory, clone)
    (wheel,) = output_directory.glob("*.whl")
    return {"wheel": wheel, "git": f"git+{clone.as_uri()}"}


@pytest.mark.network
def test_wheel_has_one_top_level_package(requirements):
    names = zipfile.ZipFile(requirements["wheel"]).namelist()
    assert {name.split("/")[0].partition("-")[0] for name in names} == {"gmb", "gmbformer"}


@pytest.mark.network
@pytest.mark.parametrize("install", [install_with_pip, install_with_uv_tool])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy_predicts_and_serves(source, install, requirements, tmp_path, clean_map, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment = install(requirements[source], tmp_path)
    packages = link_dependencies(environment)
    scripts = environment / "bin"
    resources = run_command(
        scripts / "python", "-c", "from gmb.storage import paths; print(paths.RESOURCE_DIRECTORY)", cwd=tmp_path
    )
    assert str(packages) in resources

    run_command(
        scripts / "gmb", "predict", write_raster(tmp_path / "scene.tif", make_image()), "-o", "map.tif", cwd=tmp_path
    )
    assert (read_raster(tmp_path / "map.tif") == clean_map).all()
    with run_dashboard(tmp_path / "workspace", [scripts / "gmb"]) as url, launch_chromium() as browser:
        page = browser.new_page()
        page.goto(url)
        expect(locate_loaded_tiles(page, "results").first).to_be_visible(timeout=120_000)


def test_lock_file_names_only_pypi():
    hosts = re.findall(r"\w+://([^/\"]*)", (RESOURCE_DIRECTORY / "uv.lock").read_text())
    assert set(hosts) == {"pypi.org", "files.pythonhosted.org"}


def test_lock_file_matches_requirements():
    packages = tomllib.loads((RESOURCE_DIRECTORY / "uv.lock").read_text())["package"]
    (project,) = (package for package in packages if package["name"] == "gmbformer")
    locked = {item["name"] + item["specifier"] for item in project["metadata"]["requires-dist"] if "marker" not in item}
    assert locked == set(re.findall(r"(?m)^[\w-]+\S*", (RESOURCE_DIRECTORY / "requirements.txt").read_text()))
