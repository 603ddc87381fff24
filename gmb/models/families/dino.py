"""A frozen DINOv2 (Oquab et al., 2023), a shallow convolutional branch for fine detail, and a light decoder."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm, pixel_shuffle
from transformers import Dinov2Config, Dinov2Model
from transformers.utils import logging

from gmb.models.dinov2_hub import fetch_dinov2_weights
from gmb.models.layers import make_conv_norm_relu, upsample_like
from gmb.models.registry import Architecture

DINOV2_HIDDEN_SIZE = 384
DINOV2_FEATURE_LAYERS = (3, 7, 12)
_PATCH_SIZE = 14
_CELL_SIZE = 16
"""Images are downscaled by 14/16, so that the features have the stride of a Mix Transformer's third stage."""


def make_dinov2_config() -> Dinov2Config:
    return Dinov2Config(hidden_size=DINOV2_HIDDEN_SIZE, num_attention_heads=6, image_size=518, patch_size=_PATCH_SIZE)


@cache
def load_dinov2(device: torch.device) -> nn.Module:
    """Load the DINOv2 that all models share. It is not a submodule, so it is neither trained nor checkpointed."""
    logging.disable_progress_bar()
    with torch.random.fork_rng([]):  # it may be loaded in the middle of a training step
        model: nn.Module = Dinov2Model.from_pretrained(fetch_dinov2_weights().parent, config=make_dinov2_config())
    return model.to(device).eval().requires_grad_(requires_grad=False)


@torch.no_grad()
def extract_frozen_features(images: Tensor, model: nn.Module | None = None) -> Tensor:
    """Return three normalized DINOv2 layers, concatenated: (N, 1152, H/16, W/16)."""
    rows, columns = ((size + _CELL_SIZE - 1) // _CELL_SIZE for size in images.shape[2:])
    resized = interpolate(images, (rows * _PATCH_SIZE, columns * _PATCH_SIZE), mode="bilinear", align_corners=False)
    states = (model or load_dinov2(images.device))(resized, output_hidden_states=True).hidden_states
    tokens = torch.cat(
        [layer_norm(states[layer][:, 1:], (DINOV2_HIDDEN_SIZE,)) for layer in DINOV2_FEATURE_LAYERS], dim=2
    )
    return tokens.reshape(-1, rows, columns, DINOV2_HIDDEN_SIZE * len(DINOV2_FEATURE_LAYERS)).permute(0, 3, 1, 2)


class FeatureCacheProtocol(Protocol):
    """A cache of frozen features, which saves running DINOv2 again on the same crop."""

    def get_or_compute(self, images: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor: ...


class DinoEncoder(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        fine, medium, deep, _ = architecture.widths
        self._feature_cache: FeatureCacheProtocol | None = None
        self.fine = nn.Sequential(
            make_conv_norm_relu(3, fine // 2, 3, stride=2), make_conv_norm_relu(fine // 2, fine, 3, stride=2)
        )
        self.medium = make_conv_norm_relu(fine, medium, 3, stride=2)
        self.deep = nn.Sequential(
            nn.Dropout2d(0.3), make_conv_norm_relu(DINOV2_HIDDEN_SIZE * len(DINOV2_FEATURE_LAYERS), deep)
        )

    def use_feature_cache(self, feature_cache: FeatureCacheProtocol) -> None:
        self._feature_cache = feature_cache

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return three stages and the frozen features, which only correction heads read."""
        fine = self.fine(images)
        if self._feature_cache is None:
            frozen = extract_frozen_features(images)
        else:
            frozen = self._feature_cache.get_or_compute(images, extract_frozen_features)
        return [fine, self.medium(fine), self.deep(frozen), frozen]


class DinoDecoder(nn.Module):
    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        fine, medium, deep, _ = architecture.widths
        width = architecture.decoder_width
        self.context = nn.Sequential(make_conv_norm_relu(deep, deep, 3, groups=deep), make_conv_norm_relu(deep, deep))
        # Patch features encode the position of edges within the patch, so each quadrant has separate weights.
        self.quarters = nn.Conv2d(deep, 4 * medium, 1)
        self.medium = nn.Sequential(make_conv_norm_relu(medium, width, 3), nn.Conv2d(width, fine, 1))
        self.fine = make_conv_norm_relu(fine, fine, 3)
        self.classify = nn.Conv2d(fine, class_count, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        fine, medium, deep, _ = stages
        quarters = pixel_shuffle(self.quarters(deep + self.context(deep)), 2)
        return self.classify(
            self.fine(fine + upsample_like(self.medium(medium + upsample_like(quarters, medium)), fine))
        )


def build_encoder_decoder(architecture: Architecture, class_count: int) -> tuple[nn.Module, nn.Module]:
    return DinoEncoder(architecture), DinoDecoder(architecture, class_count)
