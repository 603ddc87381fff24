"""Dataset layouts and mask formats are detected and read correctly."""

import json

import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine
from PIL import Image
from rasterio.warp import transform

from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.leakage import describe_split_leakage
from gmb.errors import DatasetError
from gmb.training.config import TrainingConfig
from gmb.training.sampler import CropSampler
from tests.support.factories import (
    NO_GEOREFERENCE,
    TINY_TRAINING_OPTIONS,
    make_image,
    make_offset_profile,
    write_raster,
)

CLASS_INDICES = (np.indices((64, 64)).sum(axis=0) // 16 % 3).astype(np.uint8)
ISPRS_COLORS = np.array([(255, 255, 255), (0, 255, 255), (0, 255, 0)], np.uint8)


def make_tile(index=0, bands=3):
    return make_image(64, 64 * (index + 1), bands)[:, :, -64:]


def write_dataset(root, masks, **profile):
    for index, mask in enumerate(masks):
        write_raster(root / "train/images" / f"{index}.tif", make_tile(index), **make_offset_profile(left=64 * index))
        write_raster(root / "train/labels" / f"{index}.tif", mask, **make_offset_profile(left=64 * index), **profile)
    return root


def read_labels(dataset, index=0):
    return dataset.read_labels(dataset.samples[index], dataset.samples[index].scene.grid.pixel_bounds)


def sample_batch(dataset, arch="gmbformer-b0", **settings):
    recipe = TrainingConfig(arch=arch, crop=64, **settings)
    return CropSampler(dataset, recipe, recipe.resolve_architecture(dataset.spectral_indices)).sample_batch(0)


def open_voc_dataset(root, alphas):
    for directory in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / directory).mkdir(parents=True)
    for index, alpha in enumerate(alphas):
        Image.fromarray(np.dstack([*make_tile(index), np.broadcast_to(np.uint8(alpha), (64, 64))])).save(
            root / f"JPEGImages/p{index}.png"
        )
        Image.fromarray(CLASS_INDICES).save(root / f"SegmentationClass/p{index}.png")
    (root / "ImageSets/Segmentation/train.txt").write_bytes(b"\xef\xbb\xbfp0 \r\n\r\n")  # as Notepad saves it
    (root / "ImageSets/Segmentation/val.txt").write_text("p1")
    return SegmentationDataset(root)


def test_automatic_split_holds_out_entire_scenes(tmp_path):
    dataset = SegmentationDataset(write_dataset(tmp_path, [CLASS_INDICES] * 5) / "train")
    assert [len(dataset.get_split(name)) for name in ("train", "val")] == [4, 1]
    assert dataset.get_split("val")[0].bounds.shape == (64, 64)
    assert not describe_split_leakage(dataset)


def test_crops_exclude_the_validation_block_of_a_single_scene(tmp_path):
    mask = np.zeros((64, 64), np.uint8)
    mask[:, 52:] = 1
    dataset = SegmentationDataset(write_dataset(tmp_path, [mask]))
    assert dataset.count_class_pixels("val").tolist() == [0, 64 * 12]
    assert set(np.unique(sample_batch(dataset, batch=32).labels)) <= {0, 255}


def test_potsdam_layout_is_detected(tmp_path):
    colors = np.moveaxis(ISPRS_COLORS[CLASS_INDICES], 2, 0)
    colors[:, 0, :3] = np.transpose([(0, 0, 255), (255, 255, 0), (255, 0, 0)])  # a building, a car and clutter
    for index, tile in enumerate(("2_10", "2_11", "2_13")):
        write_raster(
            tmp_path / f"4_Ortho_RGBIR/top_potsdam_{tile}_RGBIR.tif",
            make_tile(index, 4),
            **make_offset_profile(left=64 * index),
        )
        write_raster(tmp_path / f"5_Labels_all/top_potsdam_{tile}_label.tif", colors, **NO_GEOREFERENCE)
    dataset = SegmentationDataset(tmp_path)
    assert [sample.paths.image_path.name for sample in dataset.get_split("test")] == ["top_potsdam_2_13_RGBIR.tif"]
    assert "ndvi" in dataset.spectral_indices
    np.testing.assert_array_equal(read_labels(dataset), CLASS_INDICES)
    np.testing.assert_array_equal(read_labels(SegmentationDataset(tmp_path, "potsdam-binary")), CLASS_INDICES > 0)


def test_flair_layout_is_split_by_zone(tmp_path):
    for number in range(6):
        zone = tmp_path / f"D004_2021/Z{number // 2}_AU"
        five_bands = np.concatenate([make_tile(number, 4), make_tile(number, 1) // 9])
        write_raster(zone / f"img/IMG_{number:06}.tif", five_bands, photometric="minisblack")
        write_raster(zone / f"msk/MSK_{number:06}.tif", np.array([1, 10, 7], np.uint8)[CLASS_INDICES])
    dataset = SegmentationDataset(tmp_path)
    validation_zones = [sample.paths.image_path.parents[1] for sample in dataset.get_split("val")]
    assert len(validation_zones) == 2
    assert len(set(validation_zones)) == 1
    assert "ndvi" in dataset.spectral_indices
    np.testing.assert_array_equal(read_labels(dataset), CLASS_INDICES)


@pytest.mark.parametrize(
    ("mask", "profile"),
    [
        (CLASS_INDICES, {}),
        (CLASS_INDICES.astype(np.float32), {}),
        (CLASS_INDICES, {"palette": {0: (0, 0, 0), 1: (9, 99, 9), 2: (0, 50, 0)}}),
        (CLASS_INDICES, {"palette": {0: (0, 0, 0), 1: (255, 255, 0), 2: (0, 255, 0)}}),
        (np.moveaxis(ISPRS_COLORS[CLASS_INDICES], 2, 0), {}),
        (np.stack([CLASS_INDICES] * 3), {}),
    ],
    ids=["indices", "floats", "palette", "palette with some ISPRS colors", "colors", "indices saved as RGB"],
)
def test_mask_encodings_decode_to_the_same_classes(tmp_path, mask, profile):
    dataset = SegmentationDataset(write_dataset(tmp_path, [mask], **profile))
    assert dataset.class_names == ("background", "low vegetation", "tree")
    np.testing.assert_array_equal(read_labels(dataset), CLASS_INDICES)


def test_255_is_a_class_only_if_no_mask_holds_another_value(tmp_path):
    white = (CLASS_INDICES > 0) * np.uint8(255)
    np.testing.assert_array_equal(
        read_labels(SegmentationDataset(write_dataset(tmp_path / "a", [white, 0 * white]))), CLASS_INDICES > 0
    )
    np.testing.assert_array_equal(
        read_labels(SegmentationDataset(write_dataset(tmp_path / "b", [white, white // 255]))), white
    )


@pytest.mark.parametrize(("suffix", "crs"), [("gpkg", "EPSG:3857"), ("geojson", "EPSG:4326"), ("shp", "EPSG:28992")])
def test_polygons_in_any_crs_are_rasterized(tmp_path, suffix, crs):
    write_raster(tmp_path / "images/a.tif", make_tile())
    boxes = np.array([shapely.box(10, 10, 20, 20), shapely.box(0, 0, 40, 30)])  # a tree in a lawn, in pixels
    projected = shapely.transform(
        boxes,
        lambda xy: np.transpose(transform("EPSG:32631", crs, *(make_offset_profile()["transform"] @ tuple(xy.T)))),
    )
    names = np.array(["Tree", "low_vegetation"], object)
    pyogrio.raw.write(
        tmp_path / f"labels.{suffix}", shapely.to_wkb(projected), [names], ["class"], crs=crs, geometry_type="Polygon"
    )
    expected = np.zeros((64, 64))
    expected[:30, :40] = 1
    expected[10:20, 10:20] = 2
    np.testing.assert_array_equal(read_labels(SegmentationDataset(tmp_path)), expected)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.where(CLASS_INDICES == 2, 7, CLASS_INDICES).astype(np.uint8), "value 7"),
        (CLASS_INDICES[:60], "64 × 60"),
        (None, "no mask"),
    ],
)
def test_invalid_mask_is_reported_before_training(cli, tmp_path, mask, message):
    root = write_dataset(tmp_path / "data", [CLASS_INDICES, CLASS_INDICES if mask is None else mask])
    if mask is None:
        (root / "train/labels/1.tif").unlink()
    cli("train", root, "--out", tmp_path / "run", fails=("1.tif", message))
    assert not (tmp_path / "run").exists()


def test_unknown_layout_error_names_the_expected_layout(tmp_path):
    with pytest.raises(DatasetError, match="images/"):
        SegmentationDataset(tmp_path)


def test_ndvi_in_png_alpha_is_independent_of_rgb_and_color_augmentation(tmp_path):
    low_ndvi = open_voc_dataset(tmp_path / "a", [20, 90])
    high_ndvi = open_voc_dataset(tmp_path / "b", [204, 90])
    assert [len(low_ndvi.get_split(name)) for name in ("train", "val")] == [1, 1]
    np.testing.assert_array_equal(sample_batch(low_ndvi).pixels, sample_batch(high_ndvi).pixels)
    augmented = sample_batch(high_ndvi, "segformer-ndvi-b0", colours="paper")
    assert set(np.unique(augmented.pixels[..., 3])) == {204}
    gate_index = sample_batch(high_ndvi, colours="paper").gate_index
    np.testing.assert_allclose(np.nanmean(gate_index, (1, 2)), 0.6, atol=1e-5)  # 204 / 255 × 2 − 1


def test_coarse_ndvi_raster_is_resampled_bilinearly(tmp_path):
    root = write_dataset(tmp_path, [CLASS_INDICES])
    gradient = np.tile(np.arange(8, dtype=np.float32) / 10, (8, 1))
    write_raster(
        root / "train/ndvi/0.tif", gradient, transform=make_offset_profile(-16, -16)["transform"] @ Affine.scale(16)
    )
    scene = SegmentationDataset(root).samples[0].scene
    np.testing.assert_allclose(
        scene.read_image(scene.grid.pixel_bounds, spectral_index="ndvi").spectral_index[30],
        ((np.arange(64) + 16.5) / 16 - 0.5) / 10,
        atol=1e-4,
    )


@pytest.mark.slow
def test_gate_falls_back_to_green_leaf_index_without_ndvi(cli, tmp_path):
    root = write_dataset(tmp_path / "data", [CLASS_INDICES] * 2)
    output = cli("train", root, "--out", tmp_path / "run", "--steps=1", *TINY_TRAINING_OPTIONS)
    assert "green leaf index" in output.err
    assert "gate green-leaf" in output.out
    assert (np.nanmean(sample_batch(SegmentationDataset(root)).gate_index, (1, 2)) < 0.5).all()
    cli("train", root, "--out", tmp_path / "other", "--set=gate=ndvi", fails="needs NDVI")


@pytest.mark.slow
def test_gate_threshold_that_rejects_all_crops_is_reported(cli, dataset, tmp_path):
    output = cli(
        "train", dataset, "--out", tmp_path / "run", "--steps=2", "--set=threshold=0.99", *TINY_TRAINING_OPTIONS
    )
    assert output.err.index("admits 0%") < output.err.index("Training from")
    assert "bank never written" in output.out
    assert "bank never written" in cli("evaluate", dataset, "--model", tmp_path / "run").out


@pytest.mark.slow
def test_ignored_crops_train_and_absent_class_has_no_recall(cli, tmp_path):
    nearly_ignored = np.full((64, 64), 255, np.uint8)
    nearly_ignored[0, :2] = 0, 2
    root = write_dataset(tmp_path / "data", [nearly_ignored, *[np.full((64, 64), 255, np.uint8)] * 7])
    write_raster(root / "val/images/a.tif", make_tile(9), **make_offset_profile(900))
    write_raster(root / "val/labels/a.tif", 0 * CLASS_INDICES, **make_offset_profile(900))
    cli("train", root, "--out", tmp_path / "run", "--steps=4", *TINY_TRAINING_OPTIONS)
    scores = json.loads(cli("evaluate", root, "--model", tmp_path / "run", "--json").out)
    assert scores["classes"]["low vegetation"]["Recall"] is None
    assert scores["mRecall"] == scores["classes"]["background"]["Recall"]


def test_overlapping_and_duplicate_images_are_reported_as_leakage(tmp_path):
    root = write_dataset(tmp_path, [CLASS_INDICES])
    for split, pixels, profile in (
        ("val", make_tile(5), make_offset_profile(left=32)),
        ("test", make_tile(0), NO_GEOREFERENCE),
    ):
        write_raster(root / split / "images/b.tif", pixels, **profile)
        write_raster(root / split / "labels/b.tif", CLASS_INDICES, **profile)
    assert sorted(line[:22] for line in describe_split_leakage(SegmentationDataset(root))) == [
        "test and train overlap",
        "train and val overlap ",
    ]


@pytest.mark.slow
def test_adjacent_flair_strips_do_not_overlap(shared):
    dataset = SegmentationDataset(shared / "data/flair", "flair")
    assert not describe_split_leakage(dataset)
    assert dataset.count_class_pixels("val").sum() == pytest.approx(19.7e6, rel=0.01)


def test_unknown_colors_require_a_label_spec(tmp_path):
    root = write_dataset(
        tmp_path, [np.moveaxis(np.array([(0, 0, 0), (255, 255, 0), (0, 255, 0)], np.uint8)[CLASS_INDICES], 2, 0)]
    )
    with pytest.raises(DatasetError, match="--labels"):
        SegmentationDataset(root)
    np.testing.assert_array_equal(
        read_labels(SegmentationDataset(root, "background=#000000,lawn=#FFFF00,tree=#00ff00")), CLASS_INDICES
    )


def test_mask_nodata_value_is_ignored(tmp_path):
    root = write_dataset(tmp_path, [np.where(CLASS_INDICES == 2, 15, CLASS_INDICES).astype(np.uint8)], nodata=15)
    np.testing.assert_array_equal(
        read_labels(SegmentationDataset(root)), np.where(CLASS_INDICES == 2, 255, CLASS_INDICES)
    )


def write_polygons(path, field, left=593000):
    boxes = shapely.box(left + np.array([0, 16]), 5746968, left + np.array([16, 32]), 5747000)
    names = np.array(["building", "tree"], object)
    pyogrio.raw.write(path, shapely.to_wkb(boxes), [names], [field], crs="EPSG:32631", geometry_type="Polygon")


def test_unknown_class_field_requires_a_label_spec(tmp_path):
    write_raster(tmp_path / "images/a.tif", make_tile())
    write_polygons(tmp_path / "labels.gpkg", "Type")
    with pytest.raises(DatasetError, match="field=type"):
        SegmentationDataset(tmp_path)
    assert (
        read_labels(SegmentationDataset(tmp_path, "field=Type,background=building,tree=tree"))[0].tolist()
        == [0] * 32 + [1] * 32
    )
    assert read_labels(SegmentationDataset(tmp_path, "field=none")).all()


def test_polygons_outside_all_images_are_rejected(tmp_path):
    write_raster(tmp_path / "images/a.tif", make_tile())
    write_polygons(tmp_path / "labels.gpkg", "class", left=500000)
    with pytest.raises(DatasetError, match="No polygon"):
        SegmentationDataset(tmp_path)


def test_unrelated_vector_file_does_not_replace_misnamed_masks(tmp_path):
    write_raster(tmp_path / "images/a.tif", make_tile())
    write_raster(tmp_path / "labels/a_lbl.tif", CLASS_INDICES)
    write_polygons(tmp_path / "tile_index.gpkg", "id")
    with pytest.raises(DatasetError, match="no mask for"):
        SegmentationDataset(tmp_path)


def test_training_rejects_labels_with_one_class(cli, tmp_path):
    cli(
        "train", write_dataset(tmp_path / "data", [0 * CLASS_INDICES]), "--out", tmp_path / "run", fails="is background"
    )


@pytest.mark.parametrize(
    ("stored", "dtype"), [(6000, np.uint16), (6000, np.int16), (52428, np.uint16), (204, np.uint8)]
)
def test_ndvi_stored_as_integers_is_read_on_its_scale(tmp_path, stored, dtype):
    write_raster(write_dataset(tmp_path, [CLASS_INDICES]) / "train/ndvi/0.tif", np.full((64, 64), stored, dtype))
    np.testing.assert_allclose(
        np.nanmean(sample_batch(SegmentationDataset(tmp_path)).gate_index, (1, 2)), 0.6, atol=1e-4
    )


def test_evaluate_split_all_counts_every_pixel(cli, tmp_path):
    root = write_dataset(tmp_path, [CLASS_INDICES] * 5) / "train"
    assert "1 of 5 images" in cli("evaluate", root).err
    assert json.loads(cli("evaluate", root, "--split=all", "--json").out)["pixels"] == 5 * 64 * 64
