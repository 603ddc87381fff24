"""Command-line options that several commands share."""

import json
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gmb.cli.console import print_result
from gmb.config import BaseConfig
from gmb.errors import ConfigError, Parameter
from gmb.models.hub import BUNDLED_MODEL_PAIR, DEFAULT_MODEL
from gmb.storage.atomic import write_text_atomically
from gmb.storage.outputs import reserve_outputs
from gmb.storage.paths import parse_path


def add_config_arguments(parser: ArgumentParser, title: str, config_class: type[BaseConfig], *field_names: str) -> None:
    """Add an option for each of `field_names`, or for every field of `config_class` if none is given."""
    group = parser.add_argument_group(title)
    for name, field in config_class.model_fields.items():
        if name in (field_names or config_class.model_fields):
            help_text = (field.description or "").replace("%", "%%")
            if field.default is True:
                group.add_argument(
                    Parameter(name, value=False).to_cli_option(),
                    dest=name,
                    action="store_false",
                    default=SUPPRESS,
                    help=f"do not {help_text}",
                )
            else:
                group.add_argument(Parameter(name).to_cli_option(), default=SUPPRESS, help=help_text)


def add_model_argument(parser: ArgumentParser) -> None:
    help_text = "a bundled model, a checkpoint, a run directory or hf://OWNER/NAME (default: %(default)s)"
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="M", help=help_text)


def add_model_list_arguments(parser: ArgumentParser) -> None:
    help_text = "once for each model: a bundled one, a checkpoint, a run or hf://OWNER/NAME (default: the bundled pair)"
    parser.add_argument("--model", action="append", metavar="M", help=help_text)
    parser.add_argument("--name", action="append", default=[], help="the display name of each model, in the same order")


def get_models_by_name(options: Namespace) -> dict[str, str]:
    """Return the `--model` values by display name. Duplicate names are numbered."""
    models = options.model or BUNDLED_MODEL_PAIR
    if len(options.name) > len(models):
        raise ConfigError(f"--name is given {len(options.name)} times, for {len(models)} models.")
    names = [*options.name, *models[len(options.name) :]]
    are_unique = len(set(names)) == len(names)
    return {name if are_unique else f"{name} ({index + 1})": models[index] for index, name in enumerate(names)}


def add_json_file_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--json-file", type=Path, metavar="FILE", help="also write the result as JSON")
    add_overwrite_argument(parser)


@contextmanager
def reserve_json_output(options: Namespace, inputs: Iterable[Path]) -> Iterator[Callable[[object, str], None]]:
    """Reserve `--json-file`, and yield the function that outputs a result, given its values and its text."""
    paths = [parse_path(options.json_file)] if options.json_file else []

    def write_result(values: object, text: str) -> None:
        for path in paths:
            write_text_atomically(path, json.dumps(values, indent=2))
        print_result(json.dumps(values, indent=2) if options.json else text)

    with reserve_outputs(paths, inputs, overwrite=options.overwrite):
        yield write_result


def add_dataset_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a directory of images and labels")
    help_text = (
        "what the masks' values mean: a preset such as flair or potsdam, or a list such as background=0,tree=6+7"
    )
    parser.add_argument("--labels", metavar="L", help=help_text)


def add_scheduler_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on a Dask cluster, such as tcp://host:8786")


def add_overwrite_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs")
