"""What a memory needs in order to recall by relevance, and the retriever of a memory that does not."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from typing import TYPE_CHECKING

from conversational.backends.base import Backend
from conversational.errors import InvalidInputError
from conversational.memory.progress import Progress
from conversational.memory.scope import ScopeKey
from conversational.records import Record

if TYPE_CHECKING:
    from conversational.memory.search import Search


@dataclass(frozen=True)
class Request:
    """What one `recall` or `search` asks of a retriever."""

    text: str
    limit: int
    min_similarity: float
    profile_tokens: int = 0
    zone: tzinfo | None = None
    now: float = field(default_factory=time.time)
    # The id, or some words, of a message whose fate is to be explained.
    explain: str | None = None
    # Whether the start of the session has been trimmed from the model's view.
    wants_summary: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InvalidInputError(f"query must be a string, not {type(self.text).__name__}.")


class Retriever(ABC):
    """Starts searches, and keeps whatever they need in step with the log. `Memory` tells it of every change."""

    @abstractmethod
    def start(self, request: Request) -> Search | None:
        """Begin to embed the query, and return at once. None if there is nothing to search for."""

    def check(self) -> None:  # noqa: B027
        """Raise if recall is bound to fail."""

    def stored(self, records: Sequence[Record], user_id: str | None, *, imported: bool) -> None:  # noqa: B027
        """These records of one session have been committed."""

    def edited(self, record: Record, user_id: str | None) -> None:  # noqa: B027
        """This record has a new text."""

    def renote(self, key: ScopeKey) -> None:  # noqa: B027
        """Some of this scope's notes may have been erased."""

    def copied(self, originals: Sequence[Record], copies: Sequence[Record]) -> None:  # noqa: B027
        """These records have been committed, with the same texts as their originals."""

    def erased(self, seqs: Collection[int]) -> None:  # noqa: B027
        """These records have been deleted."""

    def keep_pace(self) -> None:  # noqa: B027
        """Hold a bulk writer back until most of what it wrote is embedded."""

    def reindex(self, log: Backend, progress: Progress | None) -> int:
        return 0

    def flush_vectors(self, log: Backend) -> bool:
        return True

    def flush_notes(self) -> bool:
        return True

    def close(self) -> None:  # noqa: B027
        """Stop background work, within a few seconds."""


class ProfileOnlyRetriever(Retriever):
    """`SimpleMemory`'s. It finds no hits, and loads NumPy only if it is asked for a profile, which goes by words."""

    def start(self, request: Request) -> Search | None:
        if not request.profile_tokens:
            return None
        from conversational.memory.search import Search

        return Search(replace(request, limit=0), None)
