"""Defer SIGINT and SIGTERM until the current training step is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class DeferredSignal:
    """Records a signal within `capture_signals`, and raises its exception on exit, after inner contexts close."""

    def __init__(self) -> None:
        self._signal_number: int | None = None

    def __enter__(self) -> DeferredSignal:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None or self._signal_number is None:
            return
        if self._signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self._signal_number)

    @contextmanager
    def capture_signals(self, request_stop: Callable[[], None]) -> Iterator[None]:
        """Call `request_stop` on the first signal. A second one goes to the previous handler."""
        previous_handlers: dict[int, Any] = {}

        def handle_signal(number: int, frame: object) -> None:
            self._signal_number = number
            request_stop()
            signal.signal(number, previous_handlers[number])

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handlers[number] = signal.signal(number, handle_signal)
        try:
            yield
        finally:
            for handled_number, handler in previous_handlers.items():
                signal.signal(handled_number, handler)
