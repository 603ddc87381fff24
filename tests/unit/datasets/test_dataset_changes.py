"""Resumed runs and cached results follow every file of a dataset, and no output replaces one of them."""

import shutil

import numpy as np
import pytest
import rasterio

from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.layouts import get_dataset_signature
from gmb.errors import RunError
from gmb.training.config import TrainingConfig
from gmb.training.preflight import validate_resume, validate_run
from gmb.training.run_directory import DataRecord, RunConfig
from tests.support.factories import read_raster, write_raster


def edit_corner_pixel(path):
    with rasterio.open(path, "r+") as raster:
        values = raster.read()
        values[-1, 0, 0] ^= 1
        raster.write(values)


def add_ndvi_raster(path):
    write_raster(path, np.full((128, 128), 0.5, np.float32))


def record_run(root):
    """Return a run configuration, and the record of its data as `run.json` stores it."""
    run_config = RunConfig(dataset=str(root), recipe=TrainingConfig(arch="segformer-b0", crop=64))
    return run_config, DataRecord.model_validate_json(validate_run(run_config).get_data_record().model_dump_json())


@pytest.mark.parametrize(
    ("edit", "relative_path"),
    [
        (edit_corner_pixel, "train/images/0.tif"),
        (edit_corner_pixel, "val/images/2.tif"),
        (edit_corner_pixel, "train/labels/1.tif"),
        (add_ndvi_raster, "train/ndvi/0.tif"),
    ],
)
def test_changed_data_prevents_resume(dataset, edit, relative_path):
    run_config, record = record_run(dataset)
    edit(dataset / relative_path)
    with pytest.raises(RunError, match="has changed since this run began"):
        validate_resume(run_config, record)


def test_recompressed_image_does_not_prevent_resume(dataset):
    run_config, record = record_run(dataset)
    path = dataset / "train/images/0.tif"
    write_raster(path, read_raster(path, (1, 2, 3, 4)), band_names=("red", "green", "blue", "nir"), compress="deflate")
    assert validate_resume(run_config, record).dataset.content_digest == record.content_digest


@pytest.mark.parametrize("link_pattern", ["*", "*/*", "*/*/*.tif"], ids=["splits", "directories", "files"])
def test_signature_follows_symbolic_links(dataset, tmp_path, link_pattern):
    root = tmp_path / "links"
    for target in dataset.glob(link_pattern):
        link = root / target.relative_to(dataset)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    signature = get_dataset_signature(root)
    assert get_dataset_signature(root) == signature
    edit_corner_pixel(dataset / "val/labels/2.tif")
    assert get_dataset_signature(root) != signature


def test_content_digest_does_not_depend_on_the_directory(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    assert SegmentationDataset(copy).content_digest == SegmentationDataset(dataset).content_digest


@pytest.mark.parametrize("command", ["compare", "memory"])
def test_json_file_cannot_replace_a_dataset_file(cli, dataset, command):
    path = dataset / "train/labels/0.tif"
    content = path.read_bytes()
    cli(command, dataset, "--json-file", path, "--overwrite", fails="is an input of this command")
    assert path.read_bytes() == content


def test_compare_recomputes_a_truncated_map(cli, dataset, tmp_path):
    command = ("compare", dataset, "--maps", tmp_path / "maps", "--json")
    expected = cli(*command).out
    path = next((tmp_path / "maps").glob("*.tif"))
    path.write_bytes(path.read_bytes()[:-100])
    assert cli(*command).out == expected
