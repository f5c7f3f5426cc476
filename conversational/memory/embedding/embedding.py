"""One memory's embedder: its queries, and whether the stored vectors are its own."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

from conversational.concurrency import ForkAware, in_background, stop_at_exit
from conversational.embedders.base import Embedder
from conversational.errors import EmbeddingError
from conversational.indexes.base import Index
from conversational.memory.embedding.batches import Batcher
from conversational.memory.embedding.calibration import Calibration, model_of
from conversational.memory.embedding.identity import Identity
from conversational.memory.shelf import Shelf, Space
from conversational.recall.columns import Vectors
from conversational.recall.terms import is_english

logger = logging.getLogger("conversational")

_REMEMBERED_QUERIES = 256
# An embedder that answers sooner than this is not worth a thread.
_INLINE_SECONDS = 0.001


class Pending(NamedTuple):
    """A query's vector, and the check of the embedder, on their way."""

    vector: Future[Vectors] | None
    check: Future[Space | None] | None


class Embedding(ForkAware):
    """A turn waits for its own query. For anything else that the embedder is asked, it waits once, and briefly."""

    def __init__(
        self,
        shelf: Shelf,
        embedder: Embedder,
        index: Index | None,
        related_cosine: float | None,
        transient: bool,
        redact: Callable[[str], str],
    ) -> None:
        self.redact = redact
        self._shelf, self.embedder, self._index, self._transient = shelf, embedder, index, transient
        self.identity, self.batcher = Identity(shelf, embedder), Batcher(embedder)
        self.calibration = Calibration(shelf, self.identity, self.batcher, related_cosine)
        self._query_seconds = math.inf
        # By the text's hash. A turn's question is embedded as a query, and need not be again as a document.
        self._queries: dict[int, Vectors] = {}
        self._has_warned = False
        super().__init__()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self.running: set[Future[Vectors]] = set()
        self._check: Future[Space | None] | None = None
        self._given_up: Future[Space | None] | None = None

    @property
    def index(self) -> Index | None:
        return self._index if self._index is not None and self._index.usable else None

    def begin(self, text: str) -> Pending:
        check = None
        if self._shelf.space() not in (None, self.identity.current):
            with self._lock:
                if self._check is None or self._check.done():
                    self._check = in_background(self.identity.confirm)
                check = self._check

        def embed() -> Vectors:
            if check and self.embedder.has_model_files:  # The check settles how those are read.
                wait([check])
            return self.embed_query(text)

        stop_at_exit(self)
        if not text:
            return Pending(None, check)
        vector = in_background(embed, inline=self._query_seconds < _INLINE_SECONDS)
        self.running.add(vector)
        vector.add_done_callback(self.running.discard)
        return Pending(vector, check)

    def finish(self, pending: Pending, seconds: float) -> Vectors | None:
        """Raises `TimeoutError` if the embedder cannot be told from another in so many seconds."""
        if pending.vector:
            wait([pending.vector])
        if pending.check:
            if not wait([pending.check], 0 if pending.check is self._given_up else seconds).done:
                self._given_up = pending.check
                raise TimeoutError
            pending.check.result()
        vector = pending.vector.result() if pending.vector else None
        if vector is not None and self.identity.current and len(vector) != self.identity.current.dimensions:
            in_background(partial(self.identity.require, len(vector))).result(seconds)
        return vector

    def embed_query(self, text: str) -> Vectors:
        started, self._query_seconds = time.monotonic(), math.inf
        vector: Vectors = self.embedder.embed([text], query=True)[0]
        self._query_seconds = time.monotonic() - started
        if len(self._queries) > _REMEMBERED_QUERIES:
            self._queries.clear()
        self._queries[hash(text)] = vector
        self.check_language(text)
        return vector

    def embed(self, texts: Sequence[str]) -> dict[str, Vectors | EmbeddingError]:
        """For the background. Each text gets its vector, or the error if the embedder refuses that one."""
        made: dict[str, Vectors | EmbeddingError] = {
            text: vector for text in texts if (vector := self._queries.pop(hash(text), None)) is not None
        }
        if made and not self.identity.is_symmetric():
            made = {}
        missing = [text for text in dict.fromkeys(texts) if text not in made]
        return made | dict(zip(missing, self.batcher.embed(missing), strict=True))

    def check_language(self, text: str) -> None:
        space = self.identity.current
        is_for_english = self.embedder.name == "local" or (space is not None and model_of(space) == "local")
        can_tell = len(text) > 40 or not text.isascii()  # A few English words can pass for another language's.
        if is_for_english and can_tell and not self._has_warned and not is_english(text):
            self._has_warned = True
            logger.warning(
                "A message is not in English, which is all that the default embedder knows, so it is found mostly by "
                "its keywords. Pass embedder='multilingual', and call reindex() once if the memory has messages."
            )

    def forget_queries(self) -> None:
        self._queries.clear()

    def stop(self, seconds: float) -> None:
        """At exit. A recall that raised has left its query's thread running."""
        threads: list[Future[Any]] = [*self.running, *filter(None, [self._check])]
        wait(threads, seconds)

    def close(self) -> None:
        self.batcher.is_stopped = True
        try:
            if self.index and self.identity.current and self._transient:
                self.index.drop(self.identity.current.name)
        finally:
            if self._index:
                self._index.close()
