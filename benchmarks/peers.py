"""Baselines that do not import gmb. As a script, this times geoai, using the Python of geoai's environment."""

import sys
import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import SegformerConfig, SegformerForSemanticSegmentation

SEGFORMER_SIZES = {"b0": ([32, 64, 160, 256], [2, 2, 2, 2]), "b4": ([64, 128, 320, 512], [3, 8, 27, 3])}


def build_baseline_segformer(size: str) -> nn.Module:
    """Build a three-class SegFormer with gmb's 256-channel head. Random weights run as fast as trained ones."""
    widths, depths = SEGFORMER_SIZES[size]
    config = SegformerConfig.from_dict(
        {"hidden_sizes": widths, "depths": depths, "decoder_hidden_size": 256, "num_labels": 3}
    )
    return SegformerForSemanticSegmentation(config).eval()


class UpsampledModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.interpolate(self.model(images).logits, images.shape[2:], mode="bilinear")


@torch.inference_mode()
def predict_with_baseline_loop(model: nn.Module, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Predict `pixels` (3, H, W) in float32, in non-overlapping patches."""
    classes = np.empty(pixels.shape[1:], np.uint8)
    for top in range(0, pixels.shape[1], 512):
        for left in range(0, pixels.shape[2], 512):
            patch = np.s_[..., top : top + 512, left : left + 512]
            classes[patch] = UpsampledModel(model)(torch.from_numpy(pixels[patch])[None] / 255)[0].max(0).indices
    return classes


if __name__ == "__main__":
    from geoai.inference import predict_geotiff

    segformer = UpsampledModel(build_baseline_segformer("b4"))
    start_time = time.perf_counter()
    predict_geotiff(segformer, *sys.argv[1:], input_bands=[1, 2, 3], num_classes=3, device="cpu", verbose=False)
    print(time.perf_counter() - start_time)
