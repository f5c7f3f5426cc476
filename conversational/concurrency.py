"""Threads, deadlines and `fork()`."""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

EXIT_SECONDS = 5.0
_IDLE_SECONDS = 60.0

# Pools and native sessions that a forked child inherited. Finalising one there would wait on threads that do not
# exist, or close the parent's sockets, so they are kept for good.
inherited: list[object] = []


@functools.cache
def _pool(pid: int, name: str) -> ThreadPoolExecutor:
    # Not the loop's default pool: that has as few as five threads, and work here may wait on the loop, which
    # may in turn need its pool.
    return ThreadPoolExecutor(64, thread_name_prefix=name)


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await _in_pool("conversational", functools.partial(work, *args, **kwargs))


async def in_spare_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For a coroutine that work `in_thread` may be waiting for, with every thread of that pool taken."""
    return await _in_pool("conversational-spare", functools.partial(work, *args, **kwargs))


async def _in_pool(name: str, work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_pool(os.getpid(), name).submit(contextvars.copy_context().run, work))


def call_either(target: Any, method: str, loop: asyncio.AbstractEventLoop | None, *args: Any, **kwargs: Any) -> Any:
    """Call a method, and read to its end an iterator that it returns.

    With the `loop` of an async caller, this is for another thread, and prefers the twin whose name begins with "a".
    """

    async def call_async() -> Any:
        result = getattr(target, f"a{method}")(*args, **kwargs)
        return [item async for item in result] if isinstance(result, AsyncIterator) else await result

    if loop:
        with suppress(NotImplementedError):  # It has only the sync methods.
            return asyncio.run_coroutine_threadsafe(call_async(), loop).result()
    result = getattr(target, method)(*args, **kwargs)
    return list(result) if isinstance(result, Iterator) else result


class _Helpers:
    """Daemon threads, as many as there is work for. One that has finished waits a while for more.

    The standard pool's threads hold up a process's exit. And a new thread for each query costs a turn 2 ms.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def start(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="conversational", daemon=True).start()
        self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                if self._idle.acquire(blocking=False):  # Or else a job has just been promised to it.
                    return
            else:
                self._idle.release()


@functools.cache
def _helpers(pid: int) -> _Helpers:
    return _Helpers()


def in_background(work: Callable[[], T], *, inline: bool = False) -> Future[T]:
    """Start `work` on a thread that never holds up the process's exit; or with `inline`, do it now."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    if inline:
        run()
    else:
        _helpers(os.getpid()).start(functools.partial(contextvars.copy_context().run, run))
    return outcome


def off_loop(work: Callable[[], T]) -> T:
    """Do brief setup that touches files. Some servers raise if that happens on their event loop's own thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        is_on_loop = False
    else:
        is_on_loop = True
    return in_background(work).result() if is_on_loop else work()


def within(seconds: float, work: Callable[[], T]) -> T:
    """Run a call that has no timeout of its own. Past the deadline it is abandoned, and `TimeoutError` raised."""
    return in_background(work).result(seconds)


class Stoppable(Protocol):
    def stop(self, seconds: float) -> None:
        """End the background thread, and wait so long for it."""


def stop_at_exit(worker: Stoppable) -> None:
    """A daemon thread that is inside native code when the interpreter ends can abort the process."""
    _running().add(worker)


@functools.cache
def _running() -> weakref.WeakSet[Stoppable]:
    workers: weakref.WeakSet[Stoppable] = weakref.WeakSet()

    def stop_all() -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        for worker in list(workers):
            worker.stop(0)
        for worker in list(workers):
            worker.stop(max(0, deadline - time.monotonic()))

    atexit.register(stop_all)
    return workers


class Gate:
    """Counts the threads inside native code, so that a fork can wait until there are none."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._shut = False

    @contextmanager
    def passage(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._shut)
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def shut(self) -> None:
        with self._changed:
            self._shut = True
            self._changed.wait_for(lambda: not self._inside, timeout=30)

    def open(self) -> None:
        with self._changed:
            self._shut = False
            self._changed.notify_all()


class ForkAware:
    """An object whose locks, threads and connections are made anew in a forked child."""

    def __init__(self) -> None:
        self._gate = Gate()
        self._start()
        _watched().add(self)

    def _start(self) -> None:
        """Create what belongs to one process. Called at construction, and again in each child."""

    def _before_fork(self) -> None:
        """Called in the parent, once no thread is inside `_gate`."""


@functools.cache
def _watched() -> weakref.WeakSet[ForkAware]:
    watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()
    paused: list[ForkAware] = []
    forking = threading.Lock()

    def before() -> None:
        forking.acquire()
        paused[:] = watched
        for item in paused:
            item._gate.shut()
            item._before_fork()

    def in_parent() -> None:
        while paused:
            paused.pop()._gate.open()
        forking.release()

    def in_child() -> None:
        paused.clear()
        for item in list(watched):
            item._gate = Gate()
            item._start()
        forking.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
    return watched
