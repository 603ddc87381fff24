"""The optimizer step, and saving and loading the optimizer state."""

from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from gmb.errors import RunError
from gmb.models.network import SegmentationModel
from gmb.models.precision import select_autocast_dtype
from gmb.storage.atomic import write_atomically
from gmb.training import distributed
from gmb.training.config import TrainingConfig
from gmb.training.sampler import Batch
from gmb.training.training_loss import TrainingLoss


class Trainer:
    def __init__(
        self,
        model: SegmentationModel,
        config: TrainingConfig,
        device: torch.device,
        teacher: SegmentationModel | None = None,
    ) -> None:
        self.model = model
        self._config = config
        self._device = device
        if distributed.get_world_size() > 1 and device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        dtype = torch.float32 if config.precision == "float32" else select_autocast_dtype(device)
        self.dtype = torch.float32 if dtype == torch.float16 else dtype  # float16 would need loss scaling
        self._loss: nn.Module = TrainingLoss(model, teacher, config, device, self.dtype)
        self._loss.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if distributed.get_world_size() > 1:
            self._loss = DistributedDataParallel(self._loss, find_unused_parameters=True)
        self._batch_norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, layer in model.named_modules():
            factor = 1 if name.startswith("encoder") else config.head_factor
            decay = 0 if isinstance(layer, nn.LayerNorm | _BatchNorm | nn.GroupNorm) else config.weight_decay
            for parameter in layer.parameters(recurse=False):
                groups.setdefault((factor, decay), []).append(parameter)
        parameter_groups = [
            {"params": parameters, "factor": factor, "weight_decay": decay}
            for (factor, decay), parameters in groups.items()
        ]
        self.optimizer = (
            torch.optim.SGD(parameter_groups, momentum=0.9)
            if config.optimiser == "sgd"
            else torch.optim.AdamW(parameter_groups, fused=True)
        )

    def train_step(self, step: int, batch: Batch) -> dict[str, float]:
        """Run the zero-based `step` and return its losses. It depends only on the weights, optimizer and arguments."""
        config = self._config
        model = self.model.train(self._config.dropout)
        for layer in self._batch_norms:
            layer.train(config.batch_statistics)
        shared_seed, *rank_seeds = (
            np.random.SeedSequence([config.seed, step]).generate_state(1 + distributed.get_world_size()).tolist()
        )
        torch.manual_seed(rank_seeds[distributed.get_rank()])
        learning_rate = config.learning_rate * config.get_learning_rate_factor(step)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["factor"]
        losses = self._loss(batch, shared_seed)
        self.optimizer.zero_grad()
        losses["loss"].backward()
        if config.gradient_limit:
            nn.utils.clip_grad_norm_(model.parameters(), config.gradient_limit, foreach=True)
        self.optimizer.step()
        means = distributed.all_reduce_mean(torch.stack(list(losses.values()))).tolist()
        return dict(zip(losses, means, strict=True)) | {"learning_rate": learning_rate}

    def save_optimizer(self, path: Path) -> None:
        state = self.optimizer.state_dict()["state"]
        tensors = {f"{index}.{key}": value.cpu().contiguous() for index in state for key, value in state[index].items()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(tensors))

    def load_optimizer(self, path: Path) -> None:
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        try:
            tensors = load_file(path)
        except (SafetensorError, OSError) as error:
            raise RunError(f"The optimizer state {path} is missing or corrupt ({error}).") from error
        for name, tensor in tensors.items():
            index, _, key = name.partition(".")
            parameter = parameters[int(index)]
            # The fused optimizer ignores strides, so each moment needs the memory layout of its parameter.
            buffer = torch.empty((), device=self._device) if key == "step" else torch.empty_like(parameter)
            self.optimizer.state[parameter][key] = buffer.copy_(tensor)
