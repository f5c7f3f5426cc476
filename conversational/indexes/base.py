"""What an index outside this process does. Any call may raise `StorageError`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from conversational.embedders.base import Vectors


class Index(ABC):
    # False when this process must leave the index alone, and search exactly instead.
    usable = True
    # The most passages that `nearest` can return.
    most_results = 1 << 30

    @abstractmethod
    def held(self, space: str, session_ids: Sequence[str]) -> set[int]:
        """The `seq`s of these sessions that the index has."""

    @abstractmethod
    def add(self, space: str, vectors: Mapping[tuple[str, int], Vectors]) -> None:
        """Add or replace passage vectors by session and `seq`."""

    @abstractmethod
    def remove(self, space: str, seqs: Collection[int]) -> None: ...

    @abstractmethod
    def nearest(self, space: str, session_ids: Sequence[str], vector: Vectors, count: int) -> list[int]:
        """The `seq`s of the nearest `count` passages, nearest first."""

    @abstractmethod
    def drop(self, space: str) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass
