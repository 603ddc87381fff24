"""Write the log messages of a training run to its `log.txt`."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import override

run_logger = logging.getLogger("gmb.training.run")
run_logger.setLevel(logging.INFO)  # the file is complete whatever level the application has configured


class _StrictFileHandler(logging.FileHandler):
    @override
    def handleError(self, record: logging.LogRecord) -> None:
        """Propagate a write error such as a full disk. The base class prints a traceback and continues."""
        raise


@contextmanager
def open_run_log(path: Path, *, propagate: bool) -> Iterator[None]:
    """Append the messages of `run_logger` to `path`. With `propagate`, the application's handlers also get them."""
    with closing(_StrictFileHandler(path, encoding="utf-8")) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
        run_logger.addHandler(handler)
        run_logger.propagate = propagate
        try:
            yield
        finally:
            run_logger.propagate = True
            run_logger.removeHandler(handler)
