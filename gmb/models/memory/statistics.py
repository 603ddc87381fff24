"""Statistics of slot usage. Does not import torch."""

import numpy as np
from numpy.typing import NDArray


def compute_effective_slot_count(counts: NDArray) -> float:
    """Return the perplexity of `counts`: the number of equally used slots that would have the same entropy."""
    return float(np.exp(_compute_entropy(counts / counts.sum()))) if counts.any() else 0.0


def compute_normalized_entropy(attention: NDArray) -> NDArray:
    """Return the entropy over the last axis, scaled from 0 (one-hot) to 1 (uniform)."""
    slot_count = attention.shape[-1]
    if slot_count <= 1:
        return np.ones(attention.shape[:-1])
    return _compute_entropy(attention) / np.log(slot_count)


def count_slot_reads(attention: NDArray) -> NDArray:
    """Count how often each slot has the highest attention weight, over all positions and heads."""
    return np.bincount(attention.argmax(axis=-1).ravel(), minlength=attention.shape[-1])


def compute_mean_similarity(bank: NDArray) -> float:
    """Return the mean cosine similarity between distinct slots, which must be unit vectors."""
    count = len(bank)
    return float((np.square(bank.sum(axis=0)).sum() - count) / max(1, count * (count - 1)))


def _compute_entropy(probabilities: NDArray) -> NDArray:
    return np.asarray(-(probabilities * np.log(probabilities.clip(1e-30))).sum(axis=-1))
