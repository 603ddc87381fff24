"""Protect the user's files from a command's outputs, and those outputs from other commands."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gmb.errors import OutputError
from gmb.storage.atomic import check_writable, get_journal_path, get_temporary_prefix
from gmb.storage.hashing import compute_short_digest, get_file_signature
from gmb.storage.locks import acquire_lock


def check_suffix(path: Path, format_name: str, suffixes: tuple[str, ...]) -> None:
    if not path.is_dir() and path.suffix.lower() not in suffixes:
        raise OutputError(f"{path} will be a {format_name}, so its name must end in {suffixes[0]}.")


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if an output is one of `inputs` under any name, or is a directory that contains one."""
    existing_outputs = {_get_file_id(path): path for path in outputs if path.exists()}
    if not existing_outputs:
        return
    has_directory = any(path.is_dir() for path in existing_outputs.values())
    for source in filter(Path.exists, inputs):
        if output := existing_outputs.get(_get_file_id(source)):
            raise OutputError(f"{output} is an input of this command. Write the result to another path.")
        for parent in source.resolve().parents if has_directory else ():
            if output := existing_outputs.get(_get_file_id(parent)):
                raise OutputError(
                    f"{output} contains {source}, an input of this command. Write the result to another path."
                )


@contextmanager
def reserve_outputs(outputs: Iterable[Path], inputs: Iterable[Path], *, overwrite: bool) -> Iterator[None]:
    """Check and lock the files that a command will write with `write_atomically`. Not reentrant.

    Args:
        outputs: The files to write.
        inputs: Every file that the command reads.
        overwrite: Whether existing outputs may be replaced. Those written by an interrupted call with the same
            outputs and inputs always may, so that it can be repeated.
    """
    outputs = list(outputs)
    inputs = list(inputs) if outputs else []
    # Case is ignored, as it is by the usual file systems of Windows and macOS.
    if len({str(path.resolve()).casefold() for path in outputs}) < len(outputs):
        raise OutputError("Two outputs have the same name. Give each a different name.")
    check_not_inputs([path for path in outputs if not path.is_dir()], inputs)
    command_digest = compute_short_digest(sorted(str(path.resolve()) for path in (*outputs, *inputs)))
    with ExitStack() as stack:
        for path in outputs:
            check_writable(path, overwrite=True)
            stack.enter_context(_lock_output(path))
            check_writable(path, overwrite=overwrite or _is_from_interrupted_call(path, command_digest))
        for path in outputs:
            for temporary_path in path.parent.glob(f"{get_temporary_prefix(path)}*"):
                temporary_path.unlink()
            if len(outputs) > 1 and not _is_from_interrupted_call(path, command_digest):
                get_journal_path(path).write_text(f"{command_digest}\n")
        is_finished = False
        try:
            yield
            is_finished = True
        finally:
            for path in outputs:
                if is_finished or not _is_from_interrupted_call(path, command_digest):
                    get_journal_path(path).unlink(missing_ok=True)


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def _lock_output(path: Path) -> Iterator[None]:
    lock_path = get_journal_path(path).with_suffix(".lock")
    with acquire_lock(lock_path, OutputError(f"Another process is writing {path}.")):
        try:
            yield
        finally:
            with suppress(PermissionError):  # on Windows, where filelock removes it on release
                lock_path.unlink(missing_ok=True)


def _is_from_interrupted_call(path: Path, command_digest: str) -> bool:
    try:
        journal = get_journal_path(path).read_text().split()
        return journal[:1] == [command_digest] and compute_short_digest(get_file_signature(path)[1:]) in journal
    except FileNotFoundError:
        return False
