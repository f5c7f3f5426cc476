"""Progress of a long job: to the caller's function, or else to a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, int], None]


@contextmanager
def reporting(title: str, progress: Progress | None) -> Iterator[Progress]:
    if progress is not None or not (sys.stderr and sys.stderr.isatty()):
        yield progress or (lambda done, total: None)
        return
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
