"""DeepLabV3 (Chen et al., 2017) at a stride of 8, and DeepLabV3+ (Chen et al., 2018) at 16."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gmb.models.families.resnet import ResNetEncoder
from gmb.models.layers import make_conv_norm_relu, upsample_like
from gmb.models.registry import Architecture


def _make_atrous_conv(in_channels: int, out_channels: int, dilation: int = 1) -> nn.Module:
    return make_conv_norm_relu(in_channels, out_channels, 3, dilation)


def _make_separable_conv(in_channels: int, out_channels: int, dilation: int = 1) -> nn.Module:
    return nn.Sequential(
        make_conv_norm_relu(in_channels, in_channels, 3, dilation, groups=in_channels),
        make_conv_norm_relu(in_channels, out_channels),
    )


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling: a 1×1 branch, three dilated branches and global pooling, concatenated."""

    def __init__(
        self, in_channels: int, width: int, rate: int, make_conv: Callable[[int, int, int], nn.Module]
    ) -> None:
        super().__init__()
        self.local = nn.ModuleList(
            [
                make_conv_norm_relu(in_channels, width),
                *(make_conv(in_channels, width, rate * multiple) for multiple in (1, 2, 3)),
            ]
        )
        self.whole = make_conv_norm_relu(in_channels, width)

    def forward(self, features: Tensor) -> Tensor:
        pooled = upsample_like(self.whole(features.mean(dim=(2, 3), keepdim=True)), features)
        return torch.cat([pooled, *(branch(features) for branch in self.local)], dim=1)


class DeepLabV3Decoder(nn.Module):
    def __init__(self, in_channels: int, width: int, class_count: int) -> None:
        super().__init__()
        self.context = nn.Sequential(
            ASPP(in_channels, width, 12, _make_atrous_conv), _make_atrous_conv(5 * width, width), nn.Dropout2d(0.1)
        )
        self.classify = nn.Conv2d(width, class_count, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        return upsample_like(self.classify(self.context(stages[3])), stages[0])


class DeepLabV3PlusDecoder(nn.Module):
    def __init__(self, widths: Sequence[int], width: int, class_count: int) -> None:
        super().__init__()
        pyramid = ASPP(widths[3], width, 6, _make_separable_conv)
        self.context = nn.Sequential(pyramid, make_conv_norm_relu(5 * width, width), nn.Dropout(0.1))
        self.detail = make_conv_norm_relu(widths[0], 48)
        self.refine = nn.Sequential(_make_separable_conv(width + 48, width), _make_separable_conv(width, width))
        self.classify = nn.Conv2d(width, class_count, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        context = upsample_like(self.context(stages[3]), stages[0])
        return self.classify(self.refine(torch.cat([context, self.detail(stages[0])], dim=1)))


def build_encoder_decoder(architecture: Architecture, class_count: int) -> tuple[nn.Module, nn.Module]:
    widths = architecture.widths
    width = architecture.decoder_width
    if architecture.family == "deeplabv3plus":
        return ResNetEncoder(architecture, (1, 1, 1, 2)), DeepLabV3PlusDecoder(widths, width, class_count)
    return ResNetEncoder(architecture, (1, 1, 2, 4)), DeepLabV3Decoder(widths[3], width, class_count)
