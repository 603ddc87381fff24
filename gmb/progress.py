"""The callback through which long operations report progress."""

from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]
"""Called with the stage's description, the completed units and the total units (0 if unknown)."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Discard a progress report."""
