"""Layers and tensor operations that several model families use."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate


def upsample_like(features: Tensor, size_reference: Tensor) -> Tensor:
    return interpolate(features, size=size_reference.shape[-2:], mode="bilinear", align_corners=False)


def one_hot_encode(labels: Tensor, class_count: int) -> Tensor:
    """Convert class indices (N, H, W) to one-hot vectors (N, classes, H, W). An ignored pixel is all zeros."""
    return (labels[:, None] == torch.arange(class_count, device=labels.device)[:, None, None]).float()


def make_conv_norm_relu(
    in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1, groups: int = 1, stride: int = 1
) -> nn.Sequential:
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())
