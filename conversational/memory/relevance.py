"""The seam between a memory and recall by relevance. `SimpleMemory` has this side of it, and so needs no NumPy."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from conversational.backends.base import Backend
from conversational.errors import InvalidInputError
from conversational.memory.progress import Progress
from conversational.memory.scopes import Scope
from conversational.recall.window import Supplied, Window
from conversational.records import Dropped, Hit, Record

if TYPE_CHECKING:
    from conversational.embedders.base import Vectors


@dataclass
class Request:
    """A query, ready to run. It is embedded before any scope is locked."""

    text: str
    limit: int
    min_similarity: float
    vector: Vectors | None = None
    errors: list[str] = field(default_factory=list)


class NoRelevance:
    def new_scope(self) -> Scope:
        return Scope()

    def check(self) -> None:
        """Raise if recall is bound to fail."""

    def request(self, query: str, limit: int, min_similarity: float) -> Request:
        if not isinstance(query, str):
            raise InvalidInputError(f"query must be a string, not {type(query).__name__}.")
        return Request(query, limit, min_similarity)

    def recall(
        self, scope: Scope, request: Request, window: Window, hidden: set[int], supplied: Supplied
    ) -> tuple[list[Hit], list[Dropped]]:
        return [], []

    def stored(self, records: Sequence[Record]) -> None:
        pass

    def copied(self, originals: Sequence[Record], copies: Sequence[Record]) -> None:
        pass

    def erased(self, seqs: Collection[int]) -> None:
        pass

    def keep_pace(self) -> None:
        """Hold a bulk writer back until most of what it wrote is embedded."""

    def reindex(self, log: Backend, progress: Progress | None) -> int:
        return 0

    def flush(self, log: Backend) -> bool:
        return True

    def close(self, log: Backend) -> None:
        pass
