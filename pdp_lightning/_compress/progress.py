"""A bar in a terminal, and lines in a log, where a bar would show nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from threading import Event, Thread

from rich.progress import Progress, Task

SECONDS_BETWEEN_LINES: float = 30


@contextmanager
def showing_progress(total: int, is_shown: bool) -> Iterator[Callable[..., None]]:
    """Yields rich's `update`."""
    # The pace differs from stage to stage, so the last half minute would mislead.
    bar, over = Progress(disable=not is_shown, transient=True, speed_estimate_period=3600), Event()

    def log() -> None:  # In a thread, as a stage may take minutes without a step.
        while not over.wait(SECONDS_BETWEEN_LINES):
            bar.console.print(_line(bar.tasks[0]), markup=False, soft_wrap=True)

    with bar:
        task = bar.add_task("", total=total)
        if is_shown and not bar.console.is_terminal:
            Thread(target=log, daemon=True).start()
        try:
            yield partial(bar.update, task)
        finally:
            over.set()


def _line(task: Task) -> str:
    if task.time_remaining and task.completed > _LEAST_STEPS:
        left = timedelta(seconds=task.time_remaining)
        return f"{task.description}: {task.percentage:.0f}%, about {left} left"
    return f"{task.description}: {timedelta(seconds=round(task.elapsed or 0))} so far"


_LEAST_STEPS = 3  # Before these, the estimate would rest on stages that take no steps.
