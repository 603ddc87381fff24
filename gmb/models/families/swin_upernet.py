"""Swin (Liu et al., 2021) with UPerNet (Xiao et al., 2018), both from `transformers`."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers import SwinConfig, SwinModel, UperNetConfig
from transformers.models.upernet.modeling_upernet import UperNetHead
from transformers.utils import logging

from gmb.models.registry import Architecture


class SwinEncoder(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        depths = list(architecture.depths)
        heads = list(architecture.heads)
        config = SwinConfig(
            embed_dim=architecture.widths[0], depths=depths, num_heads=heads, drop_path_rate=architecture.drop_path
        )
        logging.set_verbosity_error()  # tracing triggers a spurious warning about a missing loss type
        self.backbone = SwinModel(config, add_pooling_layer=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        options = {"always_partition": True, "output_hidden_states_before_downsampling": True}
        return list(self.backbone(images, output_hidden_states=True, **options).reshaped_hidden_states[1:])


class UperNetDecoder(nn.Module):
    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in architecture.widths)
        self.head = UperNetHead(UperNetConfig(hidden_size=architecture.decoder_width), list(architecture.widths))
        self.head.classifier = nn.Dropout2d(0.1)
        self.classify = nn.Conv2d(architecture.decoder_width, class_count, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.norms, stages, strict=True)
        return self.classify(self.head([norm(stage.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) for norm, stage in pairs]))


def build_encoder_decoder(architecture: Architecture, class_count: int) -> tuple[nn.Module, nn.Module]:
    return SwinEncoder(architecture), UperNetDecoder(architecture, class_count)
