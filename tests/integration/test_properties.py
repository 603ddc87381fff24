"""Property-based tests with deterministic random inputs."""

import warnings
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies
from hypothesis.extra.numpy import arrays

import gmb
from gmb.config import WindowConfig
from gmb.evaluation.metrics import SegmentationMetrics, compute_confusion_matrix
from gmb.geo.grid import PixelBounds
from gmb.inference.blending import LogitAccumulator
from gmb.inference.windows import WindowLayout
from gmb.models.converters.mmseg_config import parse_mmseg_config
from gmb.models.registry import FAMILIES

deterministic = settings(deadline=None, derandomize=True, database=None)
WINDOW_CONFIGS = strategies.sampled_from(
    [WindowConfig(), WindowConfig(window=64), WindowConfig(window=128, stride=44), WindowConfig(stride=512)]
)
LITERALS = strategies.recursive(
    strategies.none() | strategies.booleans() | strategies.integers() | strategies.text(),
    lambda inner: strategies.lists(inner) | strategies.dictionaries(strategies.text(), inner),
    max_leaves=8,
)
SOURCE_TOKENS = [
    *"()[]{},=:*-.\n\\'\0 ",
    "dict",
    "model",
    "1",
    "1e999",
    "9" * 5000,
    "lambda",
    "open('ran', 'w')",
    "f'{a}'",
]


@deterministic
@given(strategies.integers(1, 3000), strategies.floats(0.1, 2), WINDOW_CONFIGS, strategies.data())
def test_windows_cover_axis_and_subregion_blends_like_full_extent(length, scale, window_config, data):
    row_layout, column_layout = (
        WindowLayout.from_config(axis_length, scale, window_config, FAMILIES["segformer"])
        for axis_length in (length, 5)
    )
    card = SimpleNamespace(classes="ab", familiarity_width=None)
    top = data.draw(strategies.integers(0, length - 1))
    subregion = PixelBounds(top, 0, data.draw(strategies.integers(top + 1, length)), 5)

    def blend_probabilities(box, noise_std):
        accumulator = LogitAccumulator(box, row_layout, column_layout, card)
        for window in row_layout.find_overlapping_windows(*box.axis_ranges[0]):
            noise = np.random.default_rng(window).normal(
                0, noise_std, (2, row_layout.window_cell_count, column_layout.window_cell_count)
            )
            accumulator.add_window((window, 0), noise + np.log([1, 3])[:, None, None])
        return accumulator.compute_layers(["probabilities"], np.ones(box.shape, bool))["probabilities"]

    assert (blend_probabilities(PixelBounds(0, 0, length, 5), 0)[1] == 75).all()
    assert np.array_equal(
        blend_probabilities(subregion, 2),
        blend_probabilities(PixelBounds(0, 0, length, 5), 2)[:, subregion.top : subregion.bottom],
    )


@deterministic
@given(arrays(np.uint8, (2, 40), elements=strategies.sampled_from([0, 1, 2, 255])))
def test_metrics_match_set_definitions(maps):
    labels, predictions = maps[:, (maps != 255).all(axis=0)]
    class_metrics = SegmentationMetrics.from_confusion_matrix(compute_confusion_matrix(*maps, 3), "abc").classes
    for index, metrics in enumerate(class_metrics.values()):
        labeled_pixels, predicted_pixels = (set(np.flatnonzero(pixels == index)) for pixels in (labels, predictions))
        assert metrics.iou == (
            pytest.approx(100 * len(labeled_pixels & predicted_pixels) / len(labeled_pixels | predicted_pixels))
            if labeled_pixels | predicted_pixels
            else None
        )
        assert metrics.recall == (
            pytest.approx(100 * len(labeled_pixels & predicted_pixels) / len(labeled_pixels))
            if labeled_pixels
            else None
        )


@pytest.mark.slow
@settings(deterministic, max_examples=6)
@given(
    strategies.sampled_from(["gmbformer-b0", "gmbformer-vote-b0", "unet-small"]),
    strategies.lists(strategies.text(min_size=1, max_size=9), min_size=2, max_size=5, unique=True),
)
def test_checkpoint_round_trips_weights_and_class_names(tmp_path_factory, arch, classes):
    model = gmb.build_model(arch, classes)
    path = tmp_path_factory.mktemp("any") / "a.safetensors"
    gmb.save_model(model, path)
    loaded = gmb.load_model(path)
    assert loaded.card.classes == tuple(classes)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@deterministic
@given(LITERALS)
def test_mmseg_config_parser_round_trips_literals(value):
    assert parse_mmseg_config(f"model = dict(a={value!r})") == {"model": {"a": value}}


@settings(deterministic, max_examples=1000)
@given(strategies.lists(strategies.sampled_from(SOURCE_TOKENS), max_size=12))
def test_mmseg_config_parser_never_executes_code(tmp_path_factory, tokens):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.chdir(directory := tmp_path_factory.getbasetemp())
        with suppress(ValueError):
            parse_mmseg_config("model = " + "".join(tokens))
    assert not (directory / "ran").exists()
