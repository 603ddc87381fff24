"""Tests of the metadata in a map's tags."""

import json

import numpy as np
import pytest
import rasterio

from gmb.errors import SceneError
from gmb.inference.map_metadata import MapMetadata
from gmb.inference.prediction_raster import PredictionRaster, build_prediction_tags
from tests.support.factories import write_raster

PREDICTION_TAG = {
    "gmbformer": "1.0",
    "scene": ["forêt.tif"],
    "area": [0, 8, 16, 24],
    "whole": False,
    "model": "a model",
    "model digest": "abc",
    "engine": "OpenVINO on CPU, float32",
    "settings": {"pixel_size": 2.0, "resample": False, "window": 256},
    "window": [256, 256],
    "decisions": {"Bands": "red, green, blue"},
    "pixels per class": [192, 64],
    "unfamiliar pixels": None,
}
CHANGE_TAG = {"values": "0: background", "earlier": {"scene": None, "model": None}, "pixels per class": []}


@pytest.mark.parametrize("stored", [PREDICTION_TAG, CHANGE_TAG, {}, {"model": "a", "key of a later version": [1]}])
def test_metadata_serializes_to_the_stored_json(stored):
    metadata = MapMetadata.model_validate_json(json.dumps(stored))
    assert json.loads(build_prediction_tags(["background", "tree"], metadata)["GMB_MAKING"]) == stored


def test_digest_key_has_the_repr_of_format_1():
    metadata = MapMetadata.model_validate(
        {key: PREDICTION_TAG[key] for key in ("window", "settings", "whole", "area", "scene")}
    )
    assert repr(metadata.to_digest_key()) == (
        "{'scene': ['forêt.tif'], 'area': Box(top=0, left=8, bottom=16, right=24), 'whole': False, "
        "'settings': {'pixel_size': 2.0, 'resample': False, 'window': 256}, 'window': (256, 256)}"
    )


@pytest.mark.parametrize("tag", ['{"model": "a', "[]", '{"area": [1]}'])
def test_corrupt_tag_raises_scene_error(tag, tmp_path):
    path = write_raster(tmp_path / "map.tif", np.zeros((8, 8), np.uint8))
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(**build_prediction_tags(["background", "tree"], MapMetadata()) | {"GMB_MAKING": tag})
    with pytest.raises(SceneError, match="GMB_MAKING"):
        PredictionRaster.from_file(path)
