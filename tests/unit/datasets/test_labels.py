"""Label values, `--labels` and label files are read exactly, or rejected with the cause."""

import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine
from PIL import ExifTags, Image

from gmb.classes import NO_DATA
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.label_spec import parse_label_schema
from gmb.datasets.leakage import describe_split_leakage
from gmb.errors import ConfigError, DatasetError, GmbError
from tests.support.factories import UTM_PROFILE, make_image, make_offset_profile, write_raster

CLASS_INDICES = (np.indices((64, 64)).sum(axis=0) // 16 % 3).astype(np.uint8)
LEFT_HALF = np.indices((64, 64))[1] < 32
IGNORE_OUTSIDE = "ignore=(outside all polygons)"


def write_dataset(root, labels, **profile):
    write_raster(root / "images/a.tif", make_image(64, 64))
    write_raster(root / "labels/a.tif", labels, **profile)
    return root


def write_polygons(root, polygons):
    """`polygons` are (class name, top, left, bottom, right), in pixels."""
    boxes = [
        shapely.box(*UTM_PROFILE["transform"] @ (left, bottom), *UTM_PROFILE["transform"] @ (right, top))
        for _, top, left, bottom, right in polygons
    ]
    names = np.array([polygon[0] for polygon in polygons], object)
    pyogrio.raw.write(
        root / "labels.gpkg", shapely.to_wkb(boxes), [names], ["class"], crs=UTM_PROFILE["crs"], geometry_type="Polygon"
    )


def read_labels(root, labels=None):
    dataset = SegmentationDataset(root, labels)
    return dataset.read_labels(dataset.samples[0], dataset.samples[0].scene.grid.pixel_bounds)


@pytest.mark.parametrize(
    ("values", "profile", "labels"),
    [
        (np.where(LEFT_HALF, CLASS_INDICES, 9), {"nodata": 9}, None),
        (np.where(LEFT_HALF, CLASS_INDICES.astype(np.int16), -9999), {"nodata": -9999}, None),
        ((CLASS_INDICES + 1) * LEFT_HALF, {"nodata": 0}, "background=1,lawn=2,tree=3"),
        (np.where(LEFT_HALF, CLASS_INDICES, np.float32("nan")), {}, None),
        (CLASS_INDICES * LEFT_HALF, {"mask": LEFT_HALF}, None),
        (np.stack([CLASS_INDICES, LEFT_HALF * np.uint8(255)]), {"alpha": "yes"}, None),
        (np.stack([*[CLASS_INDICES] * 3, LEFT_HALF * np.uint8(255)]), {"photometric": "rgb", "alpha": "yes"}, None),
    ],
    ids=["nodata value", "negative nodata value", "nodata zero", "NaN", "mask band", "gray and alpha", "RGBA"],
)
def test_declared_nodata_is_ignored(tmp_path, values, profile, labels):
    actual = read_labels(write_dataset(tmp_path, values, **profile), labels)
    np.testing.assert_array_equal(actual, np.where(LEFT_HALF, CLASS_INDICES, NO_DATA))


@pytest.mark.parametrize(("nodata", "expected_right_half"), [(0, 0), (9, NO_DATA)])
def test_data_version_1_ignores_only_nonzero_nodata(tmp_path, nodata, expected_right_half):
    root = write_dataset(tmp_path, np.where(LEFT_HALF, CLASS_INDICES, nodata), nodata=nodata)
    dataset = SegmentationDataset(root, version=1)
    actual = dataset.read_labels(dataset.samples[0], dataset.samples[0].scene.grid.pixel_bounds)
    np.testing.assert_array_equal(actual, np.where(LEFT_HALF, CLASS_INDICES, expected_right_half))


@pytest.mark.parametrize("labels", [None, "background,lawn,tree"])
def test_nodata_value_cannot_be_a_class(tmp_path, labels):
    with pytest.raises(DatasetError, match=r"declares 0 as nodata.*--labels"):
        SegmentationDataset(write_dataset(tmp_path, CLASS_INDICES, nodata=0), labels)


@pytest.mark.parametrize("labels", [None, "background,tree", "background=0,tree=255"])
def test_255_is_a_class_in_a_binary_mask(tmp_path, labels):
    root = write_dataset(tmp_path, LEFT_HALF * np.uint8(255))
    np.testing.assert_array_equal(read_labels(root, labels), LEFT_HALF)


@pytest.mark.parametrize(
    "labels",
    [
        "background=0,tree=1,2",
        "tree:2,lawn:1,background:0",
        "tree 2,lawn 1,background 0",
        "0=background,1=lawn,2=tree",
        "background=0 tree=1+2",
        "background,,tree",
        "tree=2,lawn,background",
        "background=0,tree=1-2",
        "background=0+1,tree=1+2",
        "flair,ignore=3",
        "flare",
    ],
)
def test_ambiguous_labels_option_is_rejected(tmp_path, labels):
    with pytest.raises(ConfigError, match="--labels"):
        SegmentationDataset(write_dataset(tmp_path, CLASS_INDICES), labels)


def test_explicit_values_do_not_depend_on_entry_order():
    schema = parse_label_schema(" tree = 2 ; lawn=1 ; background=0 ;")
    assert [schema.class_names[schema.value_to_class[value]] for value in range(3)] == ["background", "lawn", "tree"]


def test_sparse_polygons_require_a_meaning_for_the_outside_area(tmp_path):
    write_raster(tmp_path / "images/a.tif", make_image(200, 200))
    write_polygons(tmp_path, [("tree", 10, 10, 20, 30), ("background", 20, 10, 30, 30)])
    with pytest.raises(DatasetError, match=r"cover 1\.0%.*ignore=\(outside all polygons\)"):
        SegmentationDataset(tmp_path)
    expected = np.full((200, 200), NO_DATA)
    expected[10:20, 10:30] = 1
    expected[20:30, 10:30] = 0
    for labels in (IGNORE_OUTSIDE, f"background,tree,{IGNORE_OUTSIDE}"):
        actual = read_labels(tmp_path, labels)
        np.testing.assert_array_equal(np.where(actual == NO_DATA, NO_DATA, actual > 0), expected)
    np.testing.assert_array_equal(read_labels(tmp_path, "background=(outside all polygons)") > 0, expected == 1)


def test_polygons_in_one_part_of_a_large_image_require_a_meaning_for_the_outside_area(tmp_path):
    write_raster(tmp_path / "images/a.tif", make_image(64, 2048))
    write_polygons(tmp_path, [("tree", 0, 0, 64, 600)])
    with pytest.raises(DatasetError, match="50% of the imagery has none"):
        SegmentationDataset(tmp_path)


@pytest.mark.parametrize(
    ("offsets", "expected_counts"),
    [([0], [800, 200]), ([0, 500], [800, 200]), ([0, 40], [800 + 600, 200 + 200])],
    ids=["one image", "unlabeled image", "overlap"],
)
def test_automatic_split_of_sparse_polygons_has_labels_in_both_splits(tmp_path, offsets, expected_counts):
    for offset in offsets:
        write_raster(
            tmp_path / f"images/{offset}.tif",
            make_image(200, 700)[:, :, offset : offset + 200],
            **make_offset_profile(left=offset),
        )
    write_polygons(tmp_path, [("tree", 10, 30, 20, 80), ("background", 20, 30, 30, 80)])
    dataset = SegmentationDataset(tmp_path, IGNORE_OUTSIDE)
    assert [dataset.count_class_pixels(split).sum() for split in ("train", "val")] == expected_counts
    assert not describe_split_leakage(dataset)


@pytest.mark.parametrize(
    "profile",
    [make_offset_profile(left=10), {"crs": "EPSG:32632"}, {"transform": UTM_PROFILE["transform"] @ Affine.scale(2)}],
    ids=["shifted", "other CRS", "other pixel size"],
)
def test_mislocated_mask_is_rejected(tmp_path, profile):
    with pytest.raises(DatasetError, match="is offset from its image"):
        SegmentationDataset(write_dataset(tmp_path, CLASS_INDICES, **profile))


def write_rotated_jpeg(root, orientation, quarter_turns):
    """Return the RGB pixels as a viewer displays them."""
    displayed = np.dstack(make_image(48, 64))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for name in ("images", "labels"):
        (root / name).mkdir()
    Image.fromarray(np.rot90(displayed, quarter_turns)).save(root / "images/a.jpg", quality=98, exif=exif)
    return displayed


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotated_image_is_aligned_with_its_mask(tmp_path, orientation, quarter_turns):
    displayed = write_rotated_jpeg(tmp_path, orientation, quarter_turns)
    Image.fromarray(CLASS_INDICES[:48]).save(tmp_path / "labels/a.png")
    scene = SegmentationDataset(tmp_path).samples[0].scene
    assert np.abs(scene.read_image(scene.grid.pixel_bounds).rgb - displayed.astype(int)).mean() < 4
    np.testing.assert_array_equal(read_labels(tmp_path), CLASS_INDICES[:48])


def test_mask_of_the_unrotated_pixels_names_the_exif_tag(tmp_path):
    write_rotated_jpeg(tmp_path, 6, 1)
    Image.fromarray(CLASS_INDICES[:, :48]).save(tmp_path / "labels/a.png")
    with pytest.raises(DatasetError, match="EXIF orientation"):
        SegmentationDataset(tmp_path)


@pytest.mark.parametrize(
    ("label_path", "format_name"),
    [
        ("images/a.json", "labelme"),
        ("labels/a.json", "labelme"),
        ("labels/a.txt", "YOLO"),
        ("annotations/instances_train.json", "COCO"),
    ],
)
def test_unsupported_label_format_is_named(tmp_path, label_path, format_name):
    write_raster(tmp_path / "images/a.tif", make_image(64, 64))
    (tmp_path / label_path).parent.mkdir(exist_ok=True)
    (tmp_path / label_path).write_text("{}")
    with pytest.raises(DatasetError, match=format_name):
        SegmentationDataset(tmp_path)


def test_jpeg_mask_is_rejected_as_lossy(tmp_path):
    write_raster(tmp_path / "images/a.tif", make_image(64, 64))
    (tmp_path / "labels").mkdir()
    Image.fromarray(CLASS_INDICES).save(tmp_path / "labels/a.jpg")
    with pytest.raises(DatasetError, match=r"a\.jpg has JPEG compression"):
        SegmentationDataset(tmp_path)


def test_raster_path_is_rejected_as_dataset(tmp_path):
    with pytest.raises(GmbError, match=r"ortho\.tif is a file.*images/"):
        SegmentationDataset(write_raster(tmp_path / "ortho.tif", make_image(64, 64)))
