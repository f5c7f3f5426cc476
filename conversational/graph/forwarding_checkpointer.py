"""A base for checkpointers that change a few calls of another one."""

from __future__ import annotations

from typing import Any, Self

from langgraph.checkpoint.base import BaseCheckpointSaver


class ForwardingCheckpointer(BaseCheckpointSaver[Any]):
    """Any attribute that a subclass does not set or define is that of `_saver`, whatever kind of checkpointer it is."""

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        self._saver = saver

    def __getattribute__(self, name: str) -> Any:
        own = super().__getattribute__
        if name in own("__dict__") or name in vars(type(self)) or name == "with_allowlist":
            return own(name)
        return getattr(own("_saver"), name)

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        clone, own = object.__new__(type(self)), super().__getattribute__("__dict__")
        for name, value in {**own, "_saver": self._saver.with_allowlist(extra_allowlist)}.items():
            setattr(clone, name, value)
        return clone
