"""Fit a trained model's out-of-distribution detector to its training imagery."""

import torch

from gmb.datasets.dataset import SegmentationDataset
from gmb.models.network import SegmentationModel
from gmb.models.ood import OodDetector, concatenate_stage_features
from gmb.models.precision import enable_autocast
from gmb.training.config import TrainingConfig
from gmb.training.sampler import CropSampler

_MAX_PIXELS = 2**24
_PIXELS_PER_SAMPLE = 768
"""Input pixels per sampled feature vector. The sampling stride is made odd, so that it visits every column."""


@torch.no_grad()
def calibrate_ood_detector(
    model: SegmentationModel,
    dataset: SegmentationDataset,
    config: TrainingConfig,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Fit the detector on training crops without color augmentation, since the model is less accurate with it."""
    unaugmented_config = config.model_copy(update={"colours": "none", "pool": None, "seed": 0})
    sampler = CropSampler(dataset, unaugmented_config, model.card.architecture)
    samples = []
    model.to(device).eval()
    for step in range(min(config.steps, max(1, _MAX_PIXELS // (config.batch * config.crop**2)))):
        images = model.normalize_pixels(torch.from_numpy(sampler.sample_batch(step).pixels).to(device))
        with enable_autocast(device, dtype):
            features = concatenate_stage_features(model.encoder(images))
        features = features.permute(0, 2, 3, 1).flatten(0, 2)
        samples.append(features[:: 1 | _PIXELS_PER_SAMPLE * len(features) // images[:, 0].numel()].cpu())
    model.cpu().familiarity = detector = OodDetector(samples[0].shape[1])
    detector.fit_distribution(torch.cat(samples))
    model.card = model.card.model_copy(update={"familiarity_width": samples[0].shape[1]})
