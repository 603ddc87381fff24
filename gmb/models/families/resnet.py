"""The ResNet of `transformers`, as an encoder."""

from torch import Tensor, nn
from transformers import ResNetConfig, ResNetModel

from gmb.models.registry import Architecture


def make_resnet_config(architecture: Architecture) -> ResNetConfig:
    widths = list(architecture.widths)
    return ResNetConfig(embedding_size=widths[0] // 4, hidden_sizes=widths, depths=list(architecture.depths))


class ResNetEncoder(nn.Module):
    def __init__(self, architecture: Architecture, dilations: tuple[int, ...] = (1, 1, 1, 1)) -> None:
        """Build the encoder. A stage whose dilation exceeds 1 keeps the resolution of the previous stage."""
        super().__init__()
        self.backbone = ResNetModel(make_resnet_config(architecture))
        for stage, dilation in zip(self.backbone.encoder.stages, dilations, strict=True):
            for layer in stage.modules() if dilation > 1 else ():
                if isinstance(layer, nn.Conv2d):
                    # The convolution that loses its stride keeps the previous stage's dilation.
                    layer_dilation = dilation // layer.stride[0] if layer.kernel_size == (3, 3) else 1
                    layer.stride = (1, 1)
                    layer.dilation = (layer_dilation, layer_dilation)
                    layer.padding = (layer_dilation * (layer.kernel_size[0] // 2),) * 2

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.backbone.embedder(images)
        return [features := stage(features) for stage in self.backbone.encoder.stages]
