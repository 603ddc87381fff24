"""Predict a scene and write the result to files."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gmb
from gmb.classes import NO_DATA, build_class_palette
from gmb.cluster import open_cluster
from gmb.config import DeviceConfig, PredictionConfig, ReaderConfig, WindowConfig
from gmb.errors import SceneError
from gmb.geo.block_writer import OutputSpec, open_block_writer
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.geo.vector_sources import check_vector_path
from gmb.inference.backends.base import ModelSource, open_backend
from gmb.inference.blending import LAYER_FUNCTIONS
from gmb.inference.distributed import DistributedPredictor
from gmb.inference.encoded_blocks import predict_encoded_blocks
from gmb.inference.map_metadata import MapMetadata
from gmb.inference.prediction_raster import PredictionRaster, build_prediction_tags
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.models.hub import DEFAULT_MODEL, list_model_files
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.hashing import compute_short_digest
from gmb.storage.outputs import check_suffix, reserve_outputs
from gmb.storage.paths import StrPath, parse_path


def predict(
    scene: StrPath | Iterable[StrPath],
    output: StrPath,
    model: ModelSource = DEFAULT_MODEL,
    *,
    probabilities: StrPath | None = None,
    confidence: StrPath | None = None,
    polygons: StrPath | None = None,
    area: tuple[int, int, int, int] | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> PredictionRaster:
    """Predict the classes of a scene and write them as a Cloud Optimized GeoTIFF.

    Repeating an interrupted call resumes it from the saved blocks.

    Args:
        scene: A raster, a directory or a URL, or several of them, which are read as one mosaic.
        output: The GeoTIFF of class indices to write.
        model: The name of a bundled model, the path of a checkpoint or run, or a loaded model.
        probabilities: A GeoTIFF to write with the probability of each class, in percent.
        confidence: A GeoTIFF to write with the probability of the predicted class, in percent.
        polygons: A GeoPackage to write with the classes as polygons.
        area: The pixels to predict, as (top, left, bottom, right). The default is the full scene.
        scheduler: The URL of a Dask scheduler whose workers run the model.
        overwrite: Whether to replace existing output files.
        progress: Receives the stage, the completed units and the total units.
        **settings: Fields of `gmb.config.PredictionConfig`.

    Returns:
        The raster written to `output`, with its metadata.
    """
    values = PredictionConfig.validate_values(settings).model_dump()
    requested_outputs = {
        "classes": output,
        "probabilities": probabilities,
        "confidence": confidence,
        "polygons": polygons,
    }
    outputs = {name: parse_path(path) for name, path in requested_outputs.items() if path is not None}
    _check_suffixes(outputs)
    bounds = PixelBounds(*area) if area else None
    model_files = list_model_files(model) if isinstance(model, str | os.PathLike) else []
    with (
        Scene(scene, ReaderConfig.from_matching_fields(values)) as opened_scene,
        reserve_outputs(outputs.values(), [*opened_scene.source_files, *model_files], overwrite=overwrite),
    ):
        _clip_area(opened_scene, bounds)
        opened_scene.describe_reader()  # raises scene errors before the slow model export
        with open_cluster(scheduler, progress) as cluster:
            progress("Loading the model", 0, 0)
            device_config = DeviceConfig.from_matching_fields(values)
            backend = open_backend(
                model, DeviceConfig(precision=device_config.precision) if cluster else device_config, progress
            )
            predictor = SlidingWindowPredictor(opened_scene, backend, WindowConfig.from_matching_fields(values))
            distributed_predictor = DistributedPredictor(cluster, predictor, model, device_config) if cluster else None
            return write_prediction(predictor, outputs, bounds, progress, distributed_predictor)


def write_prediction(
    predictor: SlidingWindowPredictor,
    outputs: Mapping[str, Path],
    area: PixelBounds | None,
    progress: ProgressCallback = ignore_progress,
    distributed_predictor: DistributedPredictor | None = None,
) -> PredictionRaster:
    """Predict `area` and write `outputs`.

    `outputs` has a path for `classes`, and optionally for `probabilities`, `confidence` and `polygons`.
    """
    scene = predictor.scene
    classes = predictor.card.classes
    area = _clip_area(scene, area)
    layer_names = [name for name in LAYER_FUNCTIONS if name in outputs]
    metadata = _describe_inputs(predictor, area)
    blocks = predictor.list_blocks(area)
    resume_digest = compute_short_digest(scene.fingerprint, metadata.to_digest_key(), layer_names)
    with open_block_writer(outputs["classes"], resume_digest) as writer:
        missing_blocks = [block for block in blocks if not writer.has_block(block)]
        saved_pixel_count = sum(math.prod(block.shape) for block in set(blocks) - set(missing_blocks))

        def report_progress(stage: str, done: int, total: int) -> None:
            progress(stage, saved_pixel_count + done, saved_pixel_count + total)

        if distributed_predictor:
            encoded_blocks = distributed_predictor.predict_encoded_blocks(missing_blocks, layer_names, report_progress)
        else:
            encoded_blocks = predict_encoded_blocks(predictor, missing_blocks, layer_names, report_progress)
        with predictor.reserve_block_cache():
            for block, encoded_block in encoded_blocks:
                writer.save_block(block, encoded_block)

        progress("Writing the map", 0, 0)
        *class_pixel_counts, ood_pixel_count = writer.sum_counts(blocks) or [0] * (len(classes) + 1)
        results = {
            # The workers' backend is not in `resume_digest`, so that other workers can resume the prediction.
            "backend_description": (distributed_predictor or predictor.backend).description,
            "class_pixel_counts": tuple(class_pixel_counts),
            "ood_pixel_count": ood_pixel_count if predictor.card.familiarity_width else None,
        }
        tags = build_prediction_tags(classes, metadata.model_copy(update=results))
        layer_paths = {name: outputs[name] for name in layer_names}
        output_specs = _build_output_specs(layer_paths, classes, tags, scene.get_rpc_tags(area))
        grid = scene.grid.get_subgrid(area)
        if "polygons" in outputs:
            from gmb.inference.polygons import write_polygons  # imports scipy and pyogrio

            vrt_path = writer.write_vrt(blocks, area, grid, output_specs["classes"])
            write_polygons(vrt_path, outputs["polygons"], classes, scene, area, progress, blocks)
        for output_spec in reversed(output_specs.values()):  # the class raster is last: if it exists, all outputs do
            writer.write_cog(blocks, area, grid, output_spec)
    return PredictionRaster.from_file(outputs["classes"])


def _build_output_specs(
    layer_paths: Mapping[str, Path], classes: Sequence[str], tags: dict[str, str], rpc_tags: dict[str, str]
) -> dict[str, OutputSpec]:
    """Assign consecutive bands of the saved blocks to each layer's file."""
    band_descriptions = {
        "classes": ["class"],
        "probabilities": [f"{name} (%)" for name in classes],
        "confidence": ["confidence (%)"],
    }
    output_specs = {}
    first_band = 0
    for name, path in layer_paths.items():
        bands = dict(enumerate(band_descriptions[name], first_band))
        palette = build_class_palette(classes) if name == "classes" else None
        output_specs[name] = OutputSpec(path, bands, tags, NO_DATA, palette, rpc_tags=rpc_tags)
        first_band += len(bands)
    return output_specs


def _clip_area(scene: Scene, area: PixelBounds | None) -> PixelBounds:
    clipped = (area or scene.grid.pixel_bounds).intersect(scene.grid.pixel_bounds)
    if clipped is None:
        raise SceneError(f"The area {tuple(area or ())} is outside {scene.name}.")
    scene.check_size(clipped)
    return clipped


def _describe_inputs(predictor: SlidingWindowPredictor, area: PixelBounds) -> MapMetadata:
    scene = predictor.scene
    return MapMetadata(
        gmb_version=gmb.__version__,
        scene_names=tuple(path.name for path in scene.paths),
        area=area,
        is_full_extent=area == scene.grid.pixel_bounds,
        model_name=predictor.card.display_name,
        model_digest=predictor.backend.model_digest,
        backend_description=predictor.backend.description,
        settings=scene.reader_config.get_overrides() | predictor.window_config.get_overrides(),
        window_shape=predictor.window_shape,
        input_description=predictor.input_description,
    )


def _check_suffixes(outputs: Mapping[str, Path]) -> None:
    for name, path in outputs.items():
        if name == "polygons":
            check_suffix(path, "GeoPackage", (".gpkg",))
            check_vector_path(path)
        else:
            check_suffix(path, "GeoTIFF", (".tif", ".tiff"))
