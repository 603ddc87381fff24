"""U-Net (Ronneberger et al., 2015), with padded convolutions and batch normalization."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from gmb.models.layers import make_conv_norm_relu
from gmb.models.registry import Architecture


def _make_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        make_conv_norm_relu(in_channels, out_channels, 3), make_conv_norm_relu(out_channels, out_channels, 3)
    )


class UNetEncoder(nn.ModuleList):
    def forward(self, images: Tensor) -> list[Tensor]:
        levels: list[Tensor] = []
        for level in self:
            levels.append(level(max_pool2d(levels[-1], 2, ceil_mode=True) if levels else images))
        return levels


class UNetDecoder(nn.Module):
    def __init__(self, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        width_pairs = list(pairwise(reversed(widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(deep, width, 2, stride=2) for deep, width in width_pairs)
        self.merge = nn.ModuleList(_make_double_conv(2 * width, width) for _, width in width_pairs)
        self.classify = nn.Conv2d(widths[0], class_count, 1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        *skips, features = levels
        for enlarge, merge, skip in zip(self.enlarge, self.merge, reversed(skips), strict=True):
            upsampled = enlarge(features)[:, :, : skip.shape[2], : skip.shape[3]]  # pooling rounded odd sizes up
            features = merge(torch.cat([skip, upsampled], dim=1))
        return self.classify(features)


def build_encoder_decoder(architecture: Architecture, class_count: int) -> tuple[nn.Module, nn.Module]:
    widths = (architecture.decoder_width, *architecture.widths)
    return UNetEncoder(_make_double_conv(*pair) for pair in pairwise((3, *widths))), UNetDecoder(widths, class_count)
