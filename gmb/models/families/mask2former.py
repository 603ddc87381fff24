"""Mask2Former (Cheng et al., 2022) from `transformers`, with a ResNet encoder and its set-prediction loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d
from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation
from transformers.utils import logging

from gmb.classes import NO_DATA
from gmb.models.families.resnet import ResNetEncoder, make_resnet_config
from gmb.models.registry import Architecture

_OUTSIDE_MASK_LOGIT = -20.0


class Mask2FormerDecoder(nn.Module):
    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        width = architecture.decoder_width
        backbone = make_resnet_config(architecture)
        backbone.out_features = [f"stage{number}" for number in range(1, 5)]
        width_multipliers = {
            "feature_size": 1,
            "mask_feature_size": 1,
            "hidden_dim": 1,
            "encoder_feedforward_dim": 4,
            "dim_feedforward": 8,
        }
        settings = {name: factor * width for name, factor in width_multipliers.items()}
        # The depth follows the ResNet's third stage. ResNet-50 gives the published 6 encoder and 10 decoder layers.
        settings |= {
            "encoder_layers": architecture.depths[2],
            "decoder_layers": 1 + 3 * -(-architecture.depths[2] // 2),
        }
        logging.set_verbosity_error()  # it warns about every backbone except Swin
        model = Mask2FormerForUniversalSegmentation(
            Mask2FormerConfig.from_dict({"backbone_config": backbone, "num_labels": class_count, **settings})
        )
        self.pixels = model.model.pixel_level_module.decoder
        self.queries = model.model.transformer_module
        self.classify = model.class_predictor
        self.criterion = model.criterion
        self._loss_weights = model.weight_dict
        self._max_point_count = model.criterion.num_points

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        classes, masks = self._predict_queries(stages)[-1]
        scores = classes.softmax(dim=2)[..., :-1].transpose(1, 2) @ masks.sigmoid().flatten(2)  # drop "no object"
        return (scores.unflatten(2, masks.shape[2:]) + 1e-6).log()

    def compute_loss(self, stages: Sequence[Tensor], labels: Tensor) -> Tensor:
        """Return the loss of matching queries to class masks, summed over all decoder layers."""
        predictions = [(classes.float(), masks.float()) for classes, masks in self._predict_queries(stages)]
        # In a cell with an ignored pixel, prediction and target are both set to "outside", so it has no gradient.
        ignored = max_pool2d((labels[:, None] == NO_DATA).float(), 4) > 0
        labels = labels.masked_fill(interpolate(ignored.float(), scale_factor=4)[:, 0] > 0, NO_DATA).long()
        has_labels = (labels != NO_DATA).flatten(1).any(dim=1)
        if not has_labels.any():
            return 0 * predictions[-1][1].sum()
        target_classes = [crop[crop != NO_DATA].unique() for crop in labels[has_labels]]
        target_masks = [
            (crop == classes[:, None, None]).float()
            for crop, classes in zip(labels[has_labels], target_classes, strict=True)
        ]
        # The default point count is meant for 512-pixel crops. Limit it to the cell count of a smaller crop.
        self.criterion.num_points = self.criterion.matcher.num_points = min(self._max_point_count, ignored[0].numel())
        with torch.autocast(labels.device.type, enabled=False):
            layer_losses = [
                self.criterion(
                    masks.masked_fill(ignored, _OUTSIDE_MASK_LOGIT)[has_labels],
                    classes[has_labels],
                    target_masks,
                    target_classes,
                )
                for classes, masks in predictions
            ]
        return torch.stack(
            [weight * losses[name] for losses in layer_losses for name, weight in self._loss_weights.items()]
        ).sum()

    def _predict_queries(self, stages: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's class logits (N, Q, classes + 1) and mask logits (N, Q, H/4, W/4) for Q queries."""
        pixels = self.pixels(stages)
        outputs = self.queries(multi_scale_features=pixels.multi_scale_features, mask_features=pixels.mask_features)
        pairs = zip(outputs.intermediate_hidden_states, outputs.masks_queries_logits, strict=True)
        return [(self.classify(state.transpose(0, 1)), masks) for state, masks in pairs]


def build_encoder_decoder(architecture: Architecture, class_count: int) -> tuple[nn.Module, nn.Module]:
    return ResNetEncoder(architecture), Mask2FormerDecoder(architecture, class_count)
