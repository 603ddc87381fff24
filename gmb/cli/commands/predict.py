"""`gmb predict`: predict the class of each pixel of a scene, and write the result as a GeoTIFF."""

import logging
from argparse import ArgumentParser, Namespace

from gmb.cli.console import print_result
from gmb.cli.options import add_config_arguments, add_model_argument, add_overwrite_argument, add_scheduler_argument
from gmb.config import DeviceConfig, PredictionConfig, ReaderConfig, WindowConfig
from gmb.progress import ProgressCallback
from gmb.tables import Table

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "scenes", nargs="+", metavar="SCENE", help="a raster, a directory of rasters, or an s3:// or https:// URL"
    )
    parser.add_argument("-o", "--output", required=True, metavar="MAP.tif", help="the class raster to write")
    add_model_argument(parser)
    parser.add_argument("--probabilities", metavar="FILE.tif", help="also write each class's probability")
    parser.add_argument("--confidence", metavar="FILE.tif", help="also write the predicted class's probability")
    parser.add_argument("--polygons", metavar="FILE.gpkg", help="also write the classes as polygons")
    bound_names = ("TOP", "LEFT", "BOTTOM", "RIGHT")
    parser.add_argument("--area", nargs=4, type=int, metavar=bound_names, help="predict only these pixel bounds")
    add_scheduler_argument(parser)
    add_overwrite_argument(parser)
    add_config_arguments(parser, "scene reading", ReaderConfig)
    add_config_arguments(parser, "sliding windows", WindowConfig)
    add_config_arguments(parser, "model execution", DeviceConfig)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.inference.predict import predict

    prediction = predict(
        options.scenes,
        options.output,
        options.model,
        probabilities=options.probabilities,
        confidence=options.confidence,
        polygons=options.polygons,
        area=options.area,
        scheduler=options.scheduler,
        overwrite=options.overwrite,
        progress=progress,
        **PredictionConfig.from_matching_fields(vars(options)).get_overrides(),
    )
    processing_summary = prediction.account()
    for topic, description in processing_summary.items():
        logger.info("%s: %s", topic, description)
    if warning := prediction.format_ood_warning(
        "Inspect the map, and correct it with gmb teach or in the Map page's Teach mode."
    ):
        logger.warning("Warning: %s", warning)
    print_result(str(prediction.path))
    class_fractions = prediction.shares()
    table = Table([{"class": name, "% of pixels": 100 * fraction} for name, fraction in class_fractions.items()])
    print_result(table.to_text())
