"""SegFormer (Xie et al., 2021). GMBFormer is a SegFormer with a memory."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import conv2d
from transformers import SegformerConfig, SegformerModel

from gmb.models.layers import make_conv_norm_relu, upsample_like
from gmb.models.registry import Architecture

SEGFORMER_CONFIG_KEYS = {
    "widths": "hidden_sizes",
    "depths": "depths",
    "heads": "num_attention_heads",
    "reductions": "sr_ratios",
    "kernels": "patch_sizes",
    "mlp_ratios": "mlp_ratios",
    "drop_path": "drop_path_rate",
    "decoder_width": "decoder_hidden_size",
}
"""The `transformers` config key for each field of `Architecture`."""


def make_segformer_config(architecture: Architecture) -> SegformerConfig:
    fields = architecture.model_dump(mode="json")
    settings = {key: fields[field] for field, key in SEGFORMER_CONFIG_KEYS.items()}
    return SegformerConfig.from_dict(settings | {"num_channels": architecture.input_channel_count})


class MixTransformer(nn.ModuleList):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(SegformerModel(make_segformer_config(architecture)).stages)
        for layer in self.modules():
            if isinstance(layer, nn.LayerNorm):
                layer.eps = architecture.norm_epsilon  # `transformers` ignores the value in its config

    def forward(self, images: Tensor) -> list[Tensor]:
        return [images := stage(images) for stage in self]


class SegFormerDecoder(nn.Module):
    """The all-MLP decoder. MMSegmentation's variant normalizes each projection; that of `transformers` does not."""

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        self.width = width = architecture.decoder_width
        self.project = nn.ModuleList(
            make_conv_norm_relu(stage_width, width)
            if architecture.decoder == "mmsegmentation"
            else nn.Sequential(nn.Conv2d(stage_width, width, 1))
            for stage_width in architecture.widths
        )
        self.fuse = nn.Conv2d(4 * width, width, 1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout2d(0.1)
        self.classify = nn.Conv2d(width, class_count, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        # Fusion is linear, so each stage's term is computed before upsampling, on far fewer pixels.
        fused, *deeper = (
            conv2d(project(stage), weight)
            for stage, project, weight in zip(stages, self.project, self.fuse.weight.split(self.width, 1), strict=True)
        )
        for term in deeper:
            fused = fused + upsample_like(term, fused)
        return self.classify(self.dropout(self.norm(fused).relu()))


def build_encoder_decoder(architecture: Architecture, class_count: int) -> tuple[nn.Module, nn.Module]:
    return MixTransformer(architecture), SegFormerDecoder(architecture, class_count)
