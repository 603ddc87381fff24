"""Tests of device selection and of the model cache's size limit."""

import ctypes
import os
from types import SimpleNamespace

import pytest
import torch

from gmb.errors import ConfigError
from gmb.inference.backends import model_cache
from gmb.inference.backends.base import resolve_device

CUDA_ERROR_NO_DEVICE = 100


@pytest.mark.parametrize(
    ("driver_status", "torch_has_cuda", "expected"),
    [(0, True, "cuda"), (0, False, "cpu"), (CUDA_ERROR_NO_DEVICE, True, "cpu"), (None, True, "cpu")],
)
def test_auto_device_depends_on_driver_and_not_on_path(driver_status, torch_has_cuda, expected, monkeypatch):
    def load_library(name):
        if driver_status is None:
            raise OSError(f"{name}: cannot open shared object file")
        return SimpleNamespace(cuInit=lambda flags: driver_status)

    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(ctypes, "CDLL", load_library)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_has_cuda)
    assert resolve_device("auto") == expected


def test_cuda_device_without_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="no CUDA GPU"):
        resolve_device("cuda")


def test_cache_evicts_other_models_and_then_older_shapes(tmp_path, monkeypatch):
    monkeypatch.setenv("GMB_CACHE", str(tmp_path))
    monkeypatch.setattr(model_cache, "MAX_CACHE_BYTES", 3500)
    (model_cache.get_model_cache_directory("other") / "graph.bin").write_bytes(bytes(1000))
    directory = model_cache.get_model_cache_directory("current")
    for modification_time, name in enumerate(["graph.bin", "oldest.blob", "older.blob", "newest.blob"]):
        (directory / name).write_bytes(bytes(1000))
        os.utime(directory / name, (modification_time, modification_time))
    model_cache.evict_cached_models(directory)
    assert list(directory.parent.iterdir()) == [directory]
    assert sorted(path.name for path in directory.iterdir()) == ["graph.bin", "newest.blob", "older.blob"]
