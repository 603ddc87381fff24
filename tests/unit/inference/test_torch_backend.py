"""Tests of the PyTorch backend. Batching is tested on the CPU too; CUDA graphs need a GPU."""

import numpy as np
import pytest
import torch

import gmb
from gmb.errors import ConfigError
from gmb.inference.backends.pytorch import TorchBackend, TorchSession
from tests.support.factories import make_image

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def make_windows(count):
    return np.stack(np.split(np.dstack(make_image(64, 64 * count)), count, axis=1))


def create_limited_backend(max_batch_size, device, monkeypatch):
    backend = TorchBackend(gmb.load_model().to(device), "", "float32")
    forward = backend.model.forward_inference

    def forward_with_limit(images):
        if len(images) > max_batch_size:
            raise torch.OutOfMemoryError
        return forward(images)

    monkeypatch.setattr(backend.model, "forward_inference", forward_with_limit)
    return backend


@pytest.mark.parametrize("device", DEVICES)
def test_session_halves_batch_size_when_out_of_memory(device, monkeypatch):
    session = TorchSession(
        create_limited_backend(3, device, monkeypatch), batch_size=16, use_cuda_graph=device == "cuda"
    )
    model = gmb.load_model()
    with torch.no_grad():
        expected = model.forward_inference(model.normalize_pixels(torch.from_numpy(make_windows(11))))
    np.testing.assert_allclose(session(make_windows(11)), expected, atol=2e-2 if device == "cuda" else 1e-4)
    assert session.batch_size == 2


def test_error_names_window_option_when_one_window_is_too_large(monkeypatch):
    with pytest.raises(ConfigError, match="--window"):
        TorchSession(create_limited_backend(0, "cpu", monkeypatch), batch_size=4, use_cuda_graph=False)(make_windows(4))
