"""Collective operations for training under torchrun. With a single process they are no-ops."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

from gmb.errors import RunError, TrainingParameter
from gmb.inference.backends.base import resolve_device
from gmb.training.config import TrainingConfig

_COLLECTIVE_TIMEOUT = timedelta(hours=6)
"""The other ranks block while rank 0 reads the dataset or validates."""


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


@contextmanager
def init_process_group(config: TrainingConfig) -> Iterator[None]:
    """Join the process group that torchrun describes in the environment, if any."""
    world_size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if world_size == 1 or distributed.is_initialized():
        yield
        return
    min_local_batch = 2 if config.resolve_architecture().family_spec.has_global_pooling else 1
    if config.batch % world_size or config.batch < min_local_batch * world_size:
        valid_batch = world_size * max(min_local_batch, -(-config.batch // world_size))
        raise RunError(
            t"The global batch size {config.batch} cannot be split evenly among {world_size} processes, "
            t"with at least {min_local_batch} each. Use {TrainingParameter('batch', valid_batch)}."
        )
    if uses_cuda := resolve_device(config.device) == "cuda":
        if (local_rank := int(os.environ["LOCAL_RANK"])) >= (gpu_count := torch.cuda.device_count()):
            raise RunError(
                f"Each process needs a separate GPU, but LOCAL_RANK={local_rank} and the GPU count is {gpu_count}."
            )
        torch.cuda.set_device(local_rank)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if uses_cuda else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    yield
    wait_for_main_rank()  # torchrun times out rank 0 if the other ranks exit long before it
    distributed.destroy_process_group()  # skipped after an error, because it would block on the other ranks


def get_local_crop_indices(batch_size: int) -> range:
    """Return the indices in the global batch of the crops that this rank processes."""
    return range(get_rank() * batch_size // get_world_size(), (get_rank() + 1) * batch_size // get_world_size())


def all_reduce_mean(tensor: Tensor) -> Tensor:
    """Average `tensor` over all ranks. The result has no gradient."""
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    if get_world_size() > 1:
        distributed.all_reduce(total)
    return total / get_world_size()


def all_gather(tensor: Tensor) -> Tensor:
    """Concatenate `tensor` from all ranks along the batch dimension, in rank order."""
    if get_world_size() == 1:
        return tensor
    shards = [tensor.new_empty(tensor.shape) for _ in range(get_world_size())]
    distributed.all_gather(shards, tensor.detach().contiguous())
    return torch.cat(shards)


def broadcast_flag(*, value: bool = False) -> bool:
    """Broadcast `value` from rank 0 and return it on every rank. Blocks until rank 0 sends it."""
    flag = torch.tensor([int(value)])
    try:
        if get_world_size() > 1:
            distributed.broadcast(flag, 0)
    except RuntimeError as error:
        raise RunError(f"Broadcast failed on rank {get_rank()}: a peer process exited. See its log.") from error
    return bool(flag)


def wait_for_main_rank() -> None:
    """Block until rank 0 makes the same call."""
    broadcast_flag()
