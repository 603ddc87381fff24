"""Splits follow their lists, and do not overlap."""

import numpy as np
import pytest

from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.leakage import describe_split_leakage
from gmb.errors import DatasetError
from gmb.training.config import TrainingConfig
from gmb.training.preflight import validate_run
from gmb.training.run_directory import RunConfig
from tests.support.factories import NO_GEOREFERENCE, make_image, make_offset_profile, write_raster

CHIP_SIZE = 64


def write_chip(root, name, top=0, left=0, *, is_georeferenced=True):
    pixels = make_image(top + CHIP_SIZE, left + CHIP_SIZE)[:, top:, left:]
    profile = make_offset_profile(top, left) if is_georeferenced else NO_GEOREFERENCE
    write_raster(root / f"images/{name}.tif", pixels, **profile)
    write_raster(root / f"labels/{name}.tif", (pixels[1] > np.median(pixels[1])).astype(np.uint8), **profile)


def get_image_names(dataset, split):
    paths = (sample.paths.image_path.relative_to(dataset.root).with_suffix("") for sample in dataset.get_split(split))
    return ["/".join(part for part in path.parts if part != "images") for path in paths]


@pytest.mark.parametrize("is_georeferenced", [True, False])
def test_automatic_split_of_overlapping_chips_is_disjoint(tmp_path, is_georeferenced):
    for row, column in np.ndindex(3, 3):
        write_chip(tmp_path, f"{32 * row}_{32 * column}", 32 * row, 32 * column, is_georeferenced=is_georeferenced)
    dataset = SegmentationDataset(tmp_path)
    coverage = {split: np.zeros((128, 128), bool) for split in ("train", "val")}
    for sample in dataset.samples:
        bounds = sample.bounds.translate(*map(int, sample.paths.image_path.stem.split("_")))
        coverage[sample.split][bounds.top : bounds.bottom, bounds.left : bounds.right] = True
    np.testing.assert_array_equal(coverage["train"], ~coverage["val"])
    assert coverage["val"].mean() == pytest.approx(0.2, abs=0.01)


def test_automatic_split_keeps_overlapping_pairs_together(tmp_path):
    for index in range(5):
        write_chip(tmp_path, f"{index}a", 0, 70 * index)
        write_chip(tmp_path, f"{index}b", 32, 70 * index)
    first_name, second_name = get_image_names(SegmentationDataset(tmp_path), "val")
    assert first_name[0] == second_name[0]


def test_adjacent_chips_do_not_overlap(tmp_path):
    write_chip(tmp_path / "train", "a")
    write_chip(tmp_path / "val", "b", left=CHIP_SIZE)
    assert describe_split_leakage(SegmentationDataset(tmp_path)) == []


def test_test_split_overlap_is_reported_by_train_and_evaluate(cli, tmp_path):
    for split, left in {"train": 0, "val": 128, "test": 32}.items():
        write_chip(tmp_path / split, "a", left=left)
    run_config = RunConfig(dataset=str(tmp_path), recipe=TrainingConfig(arch="segformer-b0", crop=64))
    assert "test and train overlap" in "\n".join(validate_run(run_config).format_summary_lines())
    assert "test and train overlap" in cli("evaluate", tmp_path, "--split=test").err


@pytest.mark.parametrize("is_city_outermost", [False, True])
@pytest.mark.parametrize("line_format", ["{}/0.tif", "{}\\0", "C:\\data\\images\\{}\\0.tif"])
def test_split_lists_distinguish_directories(tmp_path, line_format, is_city_outermost):
    for city, split, left in (("paris", "train", 0), ("lyon", "val", 64)):
        write_chip(*((tmp_path / city, "0") if is_city_outermost else (tmp_path, f"{city}/0")), left=left)
        (tmp_path / f"{split}.txt").write_text(line_format.format(city))
    dataset = SegmentationDataset(tmp_path)
    assert get_image_names(dataset, "train") == ["paris/0"]
    assert get_image_names(dataset, "val") == ["lyon/0"]


@pytest.mark.parametrize(
    ("line", "message"), [("0.tif", "Add the directory"), ("nice/0.tif", "no such image"), ("tile 7", "no such image")]
)
def test_split_list_line_must_match_one_image(tmp_path, line, message):
    write_chip(tmp_path, "paris/0")
    write_chip(tmp_path, "lyon/0", left=64)
    (tmp_path / "train.txt").write_text(line)
    with pytest.raises(DatasetError, match=message):
        SegmentationDataset(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "text", "encoding"),
    [
        ("txt", "forêt 1\r\nb\r\n", "utf-8-sig"),
        ("txt", "forêt 1\r\nb\r\n", "utf-16"),
        ("txt", "forêt 1\r\nb\r\n", "cp1252"),
        ("txt", "fore\u0302t 1\rb\r", "utf-8"),
        ("txt", "# training images\n\n  FORÊT 1.TIF \nb\t\n", "utf-8"),
        ("txt", '"images/forêt 1.tif" "labels/forêt 1.tif"\n./images/b.tif labels/b.tif', "utf-8"),
        ("csv", "sep=;\nTraining set;\n;\nimage;mask\nforêt 1.tif;forêt 1.png\nb.tif;b.png\n;\n", "cp1252"),
        ("csv", '"file name"\n"forêt 1"\n"b"\n', "utf-8"),
        ("csv", ",image\n0,forêt 1\n1,b\n", "utf-8"),
        ("csv", "id;city;filename\n1;Agde;forêt 1.tif\n2;Agde;b.tif\n", "utf-8"),
    ],
)
def test_split_list_variants_give_the_same_split(tmp_path, suffix, text, encoding):
    for index, name in enumerate(("forêt 1", "b", "1")):
        write_chip(tmp_path, name, left=64 * index)
    (tmp_path / f"train.{suffix}").write_bytes(text.encode(encoding))
    (tmp_path / f"val.{suffix}").write_text("1")
    dataset = SegmentationDataset(tmp_path)
    assert get_image_names(dataset, "train") == ["forêt 1", "b"]
    assert get_image_names(dataset, "val") == ["1"]


def test_data_version_1_ignores_csv_split_lists(tmp_path):
    write_chip(tmp_path, "a")
    write_chip(tmp_path, "b", left=64)
    (tmp_path / "train.csv").write_text("a")
    assert get_image_names(SegmentationDataset(tmp_path), "train") == ["a"]
    assert get_image_names(SegmentationDataset(tmp_path, version=1), "train") == ["a", "b"]
