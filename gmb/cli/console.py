"""Console output: progress and log messages go to standard error, and results to standard output."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from gmb.progress import ProgressCallback

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

_BAR_DELAY_SECONDS = 1
_LOG_INTERVAL_SECONDS = 60


class _ProgressBar:
    """A progress callback that draws a bar on a terminal, and otherwise logs one line per minute."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._logged_time = self._start_time
        self._stage = ""
        self._bar: tqdm | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if sys.stderr.isatty():
            self._draw_bar(stage, done, total)
        elif time.monotonic() - self._logged_time > _LOG_INTERVAL_SECONDS:
            self._logged_time = time.monotonic()
            logger.info(f"{stage}: {done / total:.0%}" if total else stage)

    def _draw_bar(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage or (self._bar is not None and done < self._bar.n):
            self.close()
        if self._bar is None and time.monotonic() - self._start_time > _BAR_DELAY_SECONDS:
            from tqdm import tqdm

            bar_format = "{desc}: {percentage:3.0f}% |{bar}| {remaining} left" if total else "{desc}"
            self._bar = tqdm(
                desc=stage, initial=done, total=total or None, bar_format=bar_format, leave=False, mininterval=0.2
            )
        self._stage = stage
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


_progress_bar = _ProgressBar()


class _ConsoleHandler(logging.Handler):
    """Clears the progress bar before each message."""

    def emit(self, record: logging.LogRecord) -> None:
        _progress_bar.close()
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def open_console() -> Iterator[ProgressCallback]:
    """Send gmb's log messages to standard error, and yield the progress callback."""
    package_logger = logging.getLogger("gmb")
    handler = _ConsoleHandler()
    previous_level = package_logger.level
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(handler)
    try:
        with closing(_progress_bar):
            yield _progress_bar
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(previous_level)


def print_result(text: str) -> None:
    """Print a command's result to standard output."""
    _progress_bar.close()
    print(text, flush=True)
