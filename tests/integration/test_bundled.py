"""The bundled models meet the claims in their model cards."""

import json

import numpy as np
import pytest

import gmb
from bundling.checks import evaluate_long_beach, evaluate_open_sea
from gmb.geo.scene import Scene
from gmb.inference.backends.base import open_backend
from gmb.models.checkpoint.header import read_model_card
from gmb.models.hub import BUNDLED_MODEL_PAIR, DEFAULT_MODEL, HIGHEST_ACCURACY_MODEL, get_bundled_models
from gmb.workspace.workspace import SAMPLE_SCENE_PATH
from tests.support.factories import make_image, read_raster, write_raster

MODELS = [
    DEFAULT_MODEL,
    pytest.param(BUNDLED_MODEL_PAIR[1], marks=pytest.mark.slow),
    pytest.param(HIGHEST_ACCURACY_MODEL, marks=[pytest.mark.slow, pytest.mark.network]),
]


@pytest.mark.parametrize("name", get_bundled_models())
def test_model_is_small_accepts_coarse_pixels_and_credits_data(name):
    card = read_model_card(get_bundled_models()[name])
    assert get_bundled_models()[name].stat().st_size < 10e6
    assert 2 * card.pixel_sizes[1] >= 1.2
    assert all(credit in card.about["Data"] for credit in ("IGN", "Open Licence 2.0", "Ventura", "CC BY 4.0"))
    assert "/" not in card.origin.model_dump_json()


def test_model_pair_differs_only_in_architecture():
    first, second = (read_model_card(get_bundled_models()[name]).origin.recipe for name in BUNDLED_MODEL_PAIR)
    assert [key for key in first if first[key] != second[key]] == ["arch"]


def assert_miou_matches_card(name, score):
    claimed = float(read_model_card(get_bundled_models()[name]).about["FLAIR val"].split()[0])
    assert score == pytest.approx(claimed, abs=0.2)
    assert claimed >= 83


@pytest.mark.slow
@pytest.mark.network
def test_dino_validation_miou_matches_card(shared, cli):
    output = cli("evaluate", shared / "data/flair", "--labels=flair", "--model=greenspace-dino", "--json").out
    assert_miou_matches_card("greenspace-dino", json.loads(output)["mIoU"])


@pytest.mark.slow
def test_pair_comparison_matches_cards_and_reports_caveats(shared, cli):
    result = json.loads(cli("compare", shared / "data/flair", "--labels=flair", "--json").out)
    for name, model in zip(BUNDLED_MODEL_PAIR, result["models"], strict=True):
        assert_miou_matches_card(name, model["mIoU"])
    assert [model["model"] for model in result["models"]] == ["gmbformer-vote-b0", "segformer-b0"]
    assert result["resampled"] == {"unit": "scenes", "count": 11}
    assert ["had its checkpoint chosen on" in caveat for caveat in result["caveats"]] == [True, True]


@pytest.mark.parametrize("name", BUNDLED_MODEL_PAIR)
@pytest.mark.slow
def test_pair_generalizes_to_long_beach_and_open_sea(shared, name):
    result = evaluate_long_beach(open_backend(name), shared / "data")
    assert result["trees found"] > 75
    assert result["green mIoU"] > 75
    assert result["lawn taken for tree"] < 30
    assert evaluate_open_sea(open_backend(name), shared / "data") < 2


@pytest.mark.parametrize("name", MODELS)
def test_model_classifies_sample_canopy_lawn_and_roofs(name, tmp_path):
    classes = read_raster(gmb.predict(SAMPLE_SCENE_PATH, tmp_path / "map.tif", name).path)
    scene = Scene(SAMPLE_SCENE_PATH)
    regions = {2: np.s_[480:590, 120:200], 1: np.s_[265:330, 450:520], 0: np.s_[130:210, 490:590]}
    assert all(np.mean(classes[region] == label) > 0.8 for label, region in regions.items())
    assert (
        np.mean(classes[scene.read_image(scene.grid.pixel_bounds, spectral_index="ndvi").spectral_index < 0.15] > 0)
        < 0.07
    )


@pytest.mark.slow
def test_default_memory_is_filled_selective_and_improves_miou(cli, shared):
    result = json.loads(cli("memory", shared / "data/flair", "--labels=flair", "--json").out)
    assert result["effective_slots_written"] >= 48
    assert result["effective_slots_read"] >= 32
    assert result["attention_entropy"] <= 0.7
    assert result["mIoU"] - result["mIoU_random_bank"] >= 1


@pytest.mark.slow
def test_prediction_is_robust_to_yellow_cast(tmp_path, clean_map):
    cast = (make_image() * np.array([1.2, 1, 0.8])[:, None, None]).clip(1, 254).astype(np.uint8)
    assert (
        np.mean(
            read_raster(gmb.predict(write_raster(tmp_path / "a.tif", cast), tmp_path / "map.tif").path) == clean_map
        )
        > 0.85
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_out_of_distribution_scene_triggers_warning(cli, tmp_path, name):
    noise = write_raster(tmp_path / "a.tif", np.random.default_rng(0).integers(1, 255, (3, 256, 256), np.uint8))
    assert "gmb teach" in cli("predict", noise, "-o", tmp_path / "a map.tif", "--model", name).err
    assert "gmb teach" not in cli("predict", SAMPLE_SCENE_PATH, "-o", tmp_path / "map.tif", "--model", name).err
