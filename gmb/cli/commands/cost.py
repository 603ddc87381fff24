"""`gmb cost`: measure the size, latency and memory use of models."""

from argparse import ArgumentParser, Namespace

from gmb.cli.options import (
    add_config_arguments,
    add_json_file_argument,
    add_model_list_arguments,
    get_models_by_name,
    reserve_json_output,
)
from gmb.config import DeviceConfig
from gmb.models.hub import list_model_files, locate_model
from gmb.progress import ProgressCallback
from gmb.tables import Table


def add_arguments(parser: ArgumentParser) -> None:
    add_model_list_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    add_json_file_argument(parser)
    add_config_arguments(parser, "how the models run", DeviceConfig)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.evaluation.profiling import profile_model

    model_specs = get_models_by_name(options)
    model_paths = {name: locate_model(model) for name, model in model_specs.items()}
    device_config = DeviceConfig.from_matching_fields(vars(options))
    input_files = [file for path in model_paths.values() for file in list_model_files(path)]
    with reserve_json_output(options, input_files) as write_output:
        rows = []
        for index, (name, path) in enumerate(model_paths.items()):
            progress("Measuring", index, len(model_specs))
            rows.append(profile_model(name, path, device_config).model_dump())
        write_output(rows, Table(rows).to_text())
