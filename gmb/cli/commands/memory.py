"""`gmb memory`: report how a model's memory is written and read, and its effect on the predictions."""

from argparse import ArgumentParser, Namespace

from gmb.cli.commands.evaluate import (
    add_evaluation_arguments,
    list_input_files,
    open_evaluation_dataset,
    report_data_leakage,
)
from gmb.cli.options import add_json_file_argument, add_model_argument, reserve_json_output
from gmb.config import DeviceConfig, WindowConfig
from gmb.progress import ProgressCallback
from gmb.tables import Table


def add_arguments(parser: ArgumentParser) -> None:
    add_model_argument(parser)
    add_json_file_argument(parser)
    add_evaluation_arguments(parser, "device")


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.diagnostics.memory_ablation import diagnose_memory
    from gmb.diagnostics.memory_probe import get_memory
    from gmb.models.loading import load_model

    values = vars(options)
    model = load_model(options.model, progress)
    get_memory(model)
    dataset = open_evaluation_dataset(options, model.card.classes, progress)
    report_data_leakage(options, dataset, model.card)
    with reserve_json_output(options, list_input_files(dataset, [options.model])) as write_result:
        device = DeviceConfig.from_matching_fields(values).device
        diagnostics = diagnose_memory(
            model, dataset, options.split, WindowConfig.from_matching_fields(values), device, progress
        )
        findings = [f"{question} {verdict}. {evidence}" for question, verdict, evidence in diagnostics.get_findings()]
        statistics = diagnostics.model_dump(exclude={"model_name", "split"})
        rows = [{"figure": name, diagnostics.model_name: value} for name, value in statistics.items()]
        write_result(diagnostics.model_dump(), "\n".join([*findings, "", Table(rows).to_text()]))
