"""Progress of a long job: to the caller's function, or else to a terminal or a notebook."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

Progress = Callable[[int, int], None]

_BAR_AFTER_SECONDS, _REDRAW_SECONDS = 1.0, 0.2


@contextmanager
def reporting(title: str, progress: Progress | None) -> Iterator[Progress]:
    if progress is None and "ipykernel" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        bar = _NotebookBar(title, shell)
        try:
            yield bar.update
        finally:
            bar.remove()
    elif progress is None and sys.stderr and sys.stderr.isatty():
        import rich.console
        import rich.progress

        with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bars:
            task = bars.add_task(title, total=None)
            yield lambda done, total: bars.update(task, completed=done, total=total)
    else:
        yield progress or (lambda done, total: None)


class _NotebookBar:
    """It appears once the job has taken a while. Rich's own would need widgets, which many notebooks lack."""

    def __init__(self, title: str, shell: Any) -> None:
        self._title, self._publish, self._id = title, shell.display_pub.publish, uuid4().hex
        self._next_at, self._is_shown = time.monotonic() + _BAR_AFTER_SECONDS, False

    def update(self, done: int, total: int) -> None:
        if time.monotonic() >= self._next_at:
            self._show(f'{self._title} <progress value="{done}" max="{total}"></progress> {done:,} of {total:,}')
            self._next_at, self._is_shown = time.monotonic() + _REDRAW_SECONDS, True

    def remove(self) -> None:
        if self._is_shown:
            self._show("")

    def _show(self, html: str) -> None:
        self._publish({"text/html": html}, transient={"display_id": self._id}, update=self._is_shown)
