"""Convert a one-channel sigmoid classifier to the two-channel softmax classifier that gmb uses."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

_WEIGHT = "decoder.classify.weight"
_BIAS = "decoder.classify.bias"


def expand_sigmoid_head(tensors: Mapping[str, Tensor], threshold: float) -> dict[str, Tensor]:
    """Return `tensors` with the logits (logit(threshold), z) in place of z.

    The argmax is then `sigmoid(z) > threshold`. The softmax is `sigmoid(z - logit(threshold))`, which is
    `sigmoid(z)` for a threshold of 0.5.
    """
    if not 0 < threshold < 1:
        raise ValueError(f"threshold must be between 0 and 1, but is {threshold}")
    weight = tensors[_WEIGHT].float()
    bias = tensors[_BIAS].float()
    background_bias = torch.full_like(bias, math.log(threshold / (1 - threshold)))
    head = {_WEIGHT: torch.cat([torch.zeros_like(weight), weight]), _BIAS: torch.cat([background_bias, bias])}
    return {**tensors, **head}


def add_background_class(class_names: Sequence[str]) -> tuple[str, ...]:
    """Name the negative class of a sigmoid head, if `class_names` has only the positive one."""
    if len(class_names) == 1:
        return ("background", *class_names)
    return tuple(class_names)
