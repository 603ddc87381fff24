"""Predict blocks on a Dask cluster. Workers read the scene directly and return each block as a small GeoTIFF."""

import math
import os
from collections.abc import Iterator, Sequence

import numpy as np

from gmb.cluster import Cluster
from gmb.config import BaseConfig, DeviceConfig, ReaderConfig, WindowConfig
from gmb.errors import ClusterError, ModelError
from gmb.geo.grid import PixelBounds
from gmb.geo.remote import RemotePath
from gmb.geo.scene import Scene
from gmb.inference.backends.base import ModelSource, open_backend
from gmb.inference.encoded_blocks import predict_encoded_blocks
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.models.hub import resolve_existing_path
from gmb.progress import ProgressCallback
from gmb.storage.cache import memoize

_MAX_BLOCKS_PER_TASK = 40
"""Windows on a task's boundary are inferred twice, so tasks are large. A killed worker loses only its own tasks."""
_MIN_TASKS_PER_THREAD = 2
_PENDING_TASKS_PER_THREAD = 2

type _BoundsTuple = tuple[int, ...]
"""`PixelBounds` as a built-in type, because the scheduler may not have gmb."""


class _PredictorSpec(BaseConfig):
    """What a worker needs to rebuild the client's predictor. It is sent as JSON."""

    scene_paths: tuple[str, ...]
    scene_fingerprint: str
    model: str
    model_digest: str
    reader_config: ReaderConfig
    window_config: WindowConfig
    device_config: DeviceConfig


class DistributedPredictor:
    """Runs a copy of a `SlidingWindowPredictor` on each worker of a cluster."""

    def __init__(
        self, cluster: Cluster, predictor: SlidingWindowPredictor, model: ModelSource, device_config: DeviceConfig
    ) -> None:
        """Load the scene and the model on every worker, so that a missing file is reported before any prediction."""
        if not isinstance(model, str | os.PathLike):
            raise ModelError("Workers load the model from a file. Save it with gmb.save_model, where they can read it.")
        scene = predictor.scene
        spec = _PredictorSpec(
            scene_paths=tuple(path.url if isinstance(path, RemotePath) else str(path) for path in scene.paths),
            scene_fingerprint=scene.fingerprint,
            model=resolve_existing_path(model),
            model_digest=predictor.backend.model_digest,
            reader_config=scene.reader_config,
            window_config=predictor.window_config,
            device_config=device_config,
        )
        self._cluster = cluster
        self._spec_json = spec.model_dump_json(exclude_defaults=True)
        self.description = "; ".join(sorted(set(cluster.run_on_workers(describe_worker_backend, self._spec_json))))

    def predict_encoded_blocks(
        self, blocks: Sequence[PixelBounds], layer_names: Sequence[str], progress: ProgressCallback
    ) -> Iterator[tuple[PixelBounds, bytes]]:
        """Yield what `encoded_blocks.predict_encoded_blocks` does, in order of completion."""
        thread_count = sum(self._cluster.get_thread_counts().values())
        tasks_per_thread = max(_MIN_TASKS_PER_THREAD, math.ceil(len(blocks) / _MAX_BLOCKS_PER_TASK / thread_count))
        tasks = (
            (self._spec_json, [tuple(block) for block in partition], list(layer_names))
            for partition in partition_blocks(blocks, tasks_per_thread * thread_count)
        )
        done = 0
        total = sum(math.prod(block.shape) for block in blocks)
        progress("Mapping", done, total)
        task_results = self._cluster.map_unordered(
            predict_blocks_on_worker, tasks, lambda worker_threads: _PENDING_TASKS_PER_THREAD * worker_threads
        )
        for task_result in task_results:
            for bounds, encoded_block in task_result:
                block = PixelBounds(*bounds)
                yield block, encoded_block
                done += math.prod(block.shape)
                progress("Mapping", done, total)


def partition_blocks(blocks: Sequence[PixelBounds], partition_count: int) -> list[list[PixelBounds]]:
    """Split `blocks` into at most `partition_count` compact groups of about equal area, preserving their order.

    It bisects recursively along the longer axis.
    """
    if min(partition_count, len(blocks)) < 2:
        return [list(blocks)] if blocks else []
    corners = np.array(blocks)[:, :2]
    longer_axis = np.ptp(corners, axis=0).argmax()
    order = np.argsort(corners[:, longer_axis], kind="stable")
    cumulative_areas = np.cumsum([math.prod(blocks[index].shape) for index in order])
    first_count = partition_count // 2
    split_index = np.abs(cumulative_areas[:-1] - cumulative_areas[-1] * first_count / partition_count).argmin() + 1
    first_half = [blocks[index] for index in sorted(order[:split_index])]
    second_half = [blocks[index] for index in sorted(order[split_index:])]
    return partition_blocks(first_half, first_count) + partition_blocks(second_half, partition_count - first_count)


def describe_worker_backend(spec_json: str, thread_count: int) -> str:
    """Compile the model on this worker, and return the description of its backend."""
    predictor = _load_predictor(spec_json, thread_count)
    predictor.create_session()
    return predictor.backend.description


def predict_blocks_on_worker(
    task: tuple[str, list[_BoundsTuple], list[str]], thread_count: int
) -> list[tuple[_BoundsTuple, bytes]]:
    """Predict and encode the blocks of `task`, which is (predictor spec, block bounds, layer names)."""
    spec_json, block_bounds, layer_names = task
    predictor = _load_predictor(spec_json, thread_count)
    blocks = [PixelBounds(*bounds) for bounds in block_bounds]
    with predictor.reserve_block_cache():
        return [(tuple(block), content) for block, content in predict_encoded_blocks(predictor, blocks, layer_names)]


@memoize(1, lambda spec_json, thread_count: spec_json)
def _load_predictor(spec_json: str, thread_count: int) -> SlidingWindowPredictor:
    """Build the predictor once per worker. The worker's threads share it."""
    spec = _PredictorSpec.model_validate_json(spec_json)
    scene = Scene(spec.scene_paths, spec.reader_config)
    if scene.fingerprint != spec.scene_fingerprint:
        raise ClusterError(f"Its scene {scene.name} differs from the client's. Both must read the same files.")
    backend = open_backend(spec.model, spec.device_config, core_count=thread_count)
    if backend.model_digest != spec.model_digest:
        raise ClusterError(f"Its model {spec.model} differs from the client's. Both must read the same files.")
    return SlidingWindowPredictor(scene, backend, spec.window_config)
