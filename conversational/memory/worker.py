"""A background thread, and how it backs off. Nothing here must survive a crash: what is left to do is in the log."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from conversational.concurrency import ForkAware, stop_at_exit
from conversational.errors import RateLimitedError, describe

CLOSE_SECONDS = 5.0

# It lets the turn that woke it finish first, instead of competing with it for the interpreter.
_LINGER_SECONDS = 0.02
_IDLE_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 15.0
# A caller who waits gives up after so many failures in a row, or so many rate limits, or before a pause this long.
_FAILURES_IN_A_ROW, _RATE_LIMITS_IN_A_ROW, _LONGEST_PAUSE_WAITED_OUT = 2, 10, 60.0


class Worker(ForkAware):
    """Calls `step`, which does one piece of work and returns the seconds until there is more, or None for never.

    If it raises, `report` is told, and all its `threads` pause, each time for longer until it has `recovered`. With one
    thread, any step that returns is a recovery. `changed` also guards the work's own state.
    """

    def __init__(
        self, name: str, step: Callable[[], float | None], report: Callable[[Exception], None], threads: int = 1
    ) -> None:
        self._name, self._step, self._report, self._most_threads = name, step, report, threads
        self.stopped = False
        super().__init__()

    def _start(self) -> None:
        self.changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._working = 0
        self._is_woken = self._is_rate_limited = False
        self._failures = self.waiting = 0
        self._paused_until = 0.0
        # What the last step failed with.
        self.error: str | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._threads)

    def wake(self) -> None:
        with self.changed:
            self._is_woken = True
            if self._working == len(self._threads) < self._most_threads and not self.stopped:
                stop_at_exit(self)
                self._threads.add(
                    thread := threading.Thread(target=self._run, name=f"conversational-{self._name}", daemon=True)
                )
                thread.start()
            self.changed.notify_all()

    def retry_now(self) -> None:
        """An outage seems to be over. A rate limit is waited out all the same."""
        with self.changed:
            if self._failures and not self._is_rate_limited:
                self._failures, self._paused_until = 0, 0.0
                self.changed.notify_all()

    def wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> bool:
        """False if time ran out, or the work keeps failing."""
        deadline = time.monotonic() + seconds

        def is_hopeless() -> bool:
            if self.stopped or self._paused_until > min(deadline, time.monotonic() + _LONGEST_PAUSE_WAITED_OUT):
                return True
            return self._failures >= (_RATE_LIMITS_IN_A_ROW if self._is_rate_limited else _FAILURES_IN_A_ROW)

        with self.changed:
            self.waiting += 1
            try:
                self.changed.notify_all()
                self.changed.wait_for(lambda: is_done() or is_hopeless(), None if seconds == math.inf else seconds)
            finally:
                self.waiting -= 1
            return is_done()

    def stop(self, seconds: float) -> None:
        with self.changed:
            self.stopped, threads = True, list(self._threads)
            self.changed.notify_all()
        for thread in threads:
            thread.join(seconds)

    def recovered(self) -> None:
        with self.changed:
            self._failures, self._is_rate_limited, self.error = 0, False, None
            self.changed.notify_all()

    def _run(self) -> None:
        due_in: float | None = None
        while self._await_work(due_in):
            try:
                due_in = self._step()
            except Exception as error:  # This thread has no caller to tell.
                due_in = 0
                self._back_off(error)
            else:
                if self._most_threads == 1:
                    self.recovered()
            with self.changed:
                self._working -= 1

    def _await_work(self, due_in: float | None) -> bool:
        """False ends the thread."""
        with self.changed:
            if due_in != 0:
                self.changed.wait_for(lambda: self._is_woken or self.stopped, due_in or _IDLE_SECONDS)
                self.changed.wait_for(lambda: self.waiting or self.stopped, _LINGER_SECONDS)
            while not self.stopped and (pause := self._paused_until - time.monotonic()) > 0:
                self.changed.wait(pause)
            if self.stopped or (due_in is None and not self._is_woken):
                self._threads.remove(threading.current_thread())
                return False
            self._is_woken, self._working = False, self._working + 1
            return True

    def _back_off(self, error: Exception) -> None:
        if not self.stopped:
            self._report(error)
        with self.changed:
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failures, 10), _LONGEST_PAUSE_SECONDS)
            self._is_rate_limited = isinstance(error, RateLimitedError)
            if isinstance(error, RateLimitedError) and error.retry_after is not None:
                pause = max(error.retry_after, _FIRST_PAUSE_SECONDS)
            self._failures += 1
            self._paused_until, self.error = max(self._paused_until, time.monotonic() + pause), describe(error)
            self.changed.notify_all()
