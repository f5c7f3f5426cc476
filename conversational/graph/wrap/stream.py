"""Pass the agent's stream on, in the shape that the caller asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from conversational.graph.wrap.langgraph_private import INTERRUPT


def _is_about_last_step(mode: str, data: Any) -> bool:
    """Whether a chunk tells of the step that has ended, and so does not show that another follows."""
    return (
        mode == "checkpoints" or (mode == "tasks" and "result" in data) or (mode == "debug" and data["type"] != "task")
    )


class Relay:
    """The last `values` chunk carries the report, so each is held back until it is known not to be the last.

    That costs no time: `tasks` announces the next step before it runs.
    """

    def __init__(
        self, stream_mode: str | Sequence[str], *, subgraphs: bool, version: str, hide: Callable[[Any], Any]
    ) -> None:
        self._wanted = {stream_mode} if isinstance(stream_mode, str) else set(stream_mode)
        self._labelled, self._subgraphs, self._parts = isinstance(stream_mode, list), subgraphs, version == "v2"
        self._hide = hide
        self.modes: list[Any] = sorted(self._wanted | {"updates", "values", "tasks"})
        self._own_namespace: tuple[str, ...] | None = None
        self._held: list[dict[str, Any]] = []
        self.last_values: Any = None
        self.interrupted = False

    def accept(self, chunk: Any) -> list[Any]:
        """Take one of the agent's chunks, and return those that are ready for the caller."""
        part = (
            chunk if self._parts else {"ns": chunk[0] if self._subgraphs else (), "type": chunk[-2], "data": chunk[-1]}
        )
        mode, data = part["type"], part["data"]
        if self._own_namespace is None and mode in ("updates", "values", "tasks"):
            self._own_namespace = part["ns"]
        own = part["ns"] == self._own_namespace or not self._subgraphs
        if not own and mode in self._wanted and mode not in ("messages", "custom"):
            part = {**part, "data": self._hide(data)}
        stops = own and mode == "updates" and isinstance(data, dict) and INTERRUPT in data
        self.interrupted = self.interrupted or stops
        if self._held and (stops or _is_about_last_step(mode, data)):
            self._held.append(part)
            return []
        ready = self.release()
        if own and mode == "values":
            self.last_values = data
            if mode in self._wanted:
                self._held = [part]
                return ready
        return ready + self._shaped([part])

    def release(self) -> list[Any]:
        held, self._held = self._held, []
        return self._shaped(held)

    def conclude(self, report: Mapping[str, Any] | None) -> Any:
        """Add the report to the last values, and return them.

        In place, since steps that write nothing may have followed, and the chunk be with the caller already.
        """
        if not isinstance(self.last_values, dict):
            return self.last_values
        if report is not None:
            self.last_values["memory_report"] = report
        return {key: value for key, value in self.last_values.items() if key != INTERRUPT}

    def _shaped(self, parts: Sequence[dict[str, Any]]) -> list[Any]:
        shaped = []
        for part in parts:
            if part["type"] in self._wanted:
                labels = (*[part["ns"]] * self._subgraphs, *[part["type"]] * self._labelled)
                shaped.append(part if self._parts else (*labels, part["data"]) if labels else part["data"])
        return shaped
