"""Export a PyTorch model as an OpenVINO graph."""

import json
import logging
import sys
import threading
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from gmb.errors import ModelError
from gmb.inference.backends.openvino_runtime import ov
from gmb.models.checkpoint.serialization import load_checkpoint, write_checkpoint
from gmb.models.network import SegmentationModel
from gmb.runtime import configure_gc, run_in_subprocess
from gmb.storage.temporary import create_temporary_directory

_EXAMPLE_SHAPE = (160, 224)
"""Large enough that no feature map has a size of 1, for which torch.export would specialize the graph."""


class _ExportWrapper(nn.Module):
    def __init__(self, model: SegmentationModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.forward_inference(self.model.normalize_pixels(pixels))


def export_graph(model: SegmentationModel, shape: tuple[int, int] | None, xml_path: Path, weights_path: Path) -> None:
    """Write the graph from one uint8 window (1, H, W, channels) to logits. If `shape` is None, H and W are dynamic."""
    if threading.current_thread() is threading.main_thread():
        ov.serialize(_convert_model(model, shape), xml_path, weights_path)
        return
    # torch.export patches nn.Module for the whole process, which breaks the models that a server's other threads run.
    with create_temporary_directory() as directory:
        checkpoint = directory / "model.safetensors"
        write_checkpoint(model, checkpoint)
        arguments = checkpoint, json.dumps(shape), xml_path, weights_path
        description = f"Exporting {model.card.display_name} to OpenVINO"
        run_in_subprocess(__name__, *arguments, error_type=ModelError, description=description)


def _convert_model(model: SegmentationModel, shape: tuple[int, int] | None) -> ov.Model:
    channel_count = model.card.architecture.input_channel_count
    example = torch.zeros(1, *(shape or _EXAMPLE_SHAPE), channel_count, dtype=torch.uint8)
    dynamic_shapes = None if shape else ({1: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO},)
    # With Dim.AUTO, the solver logs a traceback for each shape constraint that it cannot simplify.
    logging.getLogger("torch.fx.experimental.symbolic_shapes").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if model.card.architecture.family_spec.has_frozen_encoder:
            from gmb.models.families.dino import load_dinov2

            load_dinov2(example.device)  # keeps the loading out of the trace
        program = torch.export.export(_ExportWrapper(model.cpu()).eval(), (example,), dynamic_shapes=dynamic_shapes)
        return ov.convert_model(program, input=[([1, *(shape or (-1, -1)), channel_count], ov.Type.u8)])


if __name__ == "__main__":
    configure_gc()
    export_graph(load_checkpoint(Path(sys.argv[1])), json.loads(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
