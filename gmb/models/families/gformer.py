"""GFormer (An and Wei, 2023): SegFormer's encoder, and a decoder that fuses its stages one at a time."""

from collections.abc import Sequence

from torch import Tensor, nn

from gmb.models.families.segformer import MixTransformer
from gmb.models.layers import upsample_like
from gmb.models.registry import Architecture


class FusionBlock(nn.Module):
    """A 1×1 convolution of two concatenated feature maps, split in two so that each half runs before upsampling."""

    def __init__(self, deeper_width: int, width: int) -> None:
        super().__init__()
        self.from_deeper = nn.Conv2d(deeper_width, width, 1, bias=False)
        self.from_stage = nn.Conv2d(width, width, 1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, deeper: Tensor, stage: Tensor, size_reference: Tensor) -> Tensor:
        return self.norm(
            upsample_like(self.from_deeper(deeper), size_reference)
            + upsample_like(self.from_stage(stage), size_reference)
        ).relu()


class ProgressiveDecoder(nn.Module):
    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        deep = architecture.decoder_width  # 512 in the paper
        shallow = deep * 5 // 8  # 320 in the paper
        widths = (shallow, shallow, deep, deep)
        self.encode = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 1)
            for in_channels, out_channels in zip(architecture.widths, widths, strict=True)
        )
        self.fusions = nn.ModuleList(
            [FusionBlock(deep, deep), FusionBlock(deep, shallow), FusionBlock(shallow, shallow)]
        )
        self.classify = nn.Conv2d(shallow, class_count, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        *shallower, fused = (encode(stage) for encode, stage in zip(self.encode, stages, strict=True))
        for fusion, stage in zip(self.fusions, reversed(shallower), strict=True):
            fused = fusion(fused, stage, size_reference=stages[0])
        return self.classify(fused)


def build_encoder_decoder(architecture: Architecture, class_count: int) -> tuple[nn.Module, nn.Module]:
    return MixTransformer(architecture), ProgressiveDecoder(architecture, class_count)
