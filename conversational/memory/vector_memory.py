"""`VectorMemory`: a memory with recall by relevance."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from langchain_core.embeddings import Embeddings

from conversational.backends import Backend, Location, VectorStorage
from conversational.concurrency import off_loop
from conversational.display import counted
from conversational.errors import ConversationalError, InvalidInputError
from conversational.inputs import UNSET, as_count, as_fraction, filter_id
from conversational.memory.browsing import Bounds
from conversational.memory.cache import ScopeCache, owner_of
from conversational.memory.memory import Id, Memory, Time
from conversational.memory.progress import Progress, reporting
from conversational.memory.retriever import Request
from conversational.memory.scope import ScopeKey
from conversational.recall.budget import fit
from conversational.recall.tokens import count_tokens
from conversational.recall.window import Supplied, Window
from conversational.records import Dates, Hit, Record

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

    from conversational.memory.search import Search


class VectorMemory(Memory):
    """Recalls by recency and by relevance.

    Args:
        location: None (in process), a path (SQLite), a `postgresql://` URL, or a `Backend`.
        embedder: "local", "local:<hub id or folder>", "openai", "openai:<model>", a LangChain `Embeddings`,
            or None for keywords only.
        index: "exact", "chroma" (beside the file), a Chroma server's URL, a Chroma client, or "pgvector".
        related_cosine: The raw cosine that maps to a similarity of 0.5. By default it is measured for the embedder.
        max_messages: Per session. The oldest whole turns are deleted when the session is added to.
        cache_mb: About how much RAM recently used sessions may hold.
        notes: A chat model, or its name, that keeps facts and summaries in the background. It is sent the messages.
    """

    def __init__(
        self,
        location: Location = None,
        *,
        embedder: str | Embeddings | None = "local",
        index: Any = "exact",
        related_cosine: float | None = None,
        max_messages: int | None = None,
        cache_mb: int = 256,
        notes: BaseChatModel | str | None = None,
    ) -> None:
        # Imported here, so that importing the package does not import NumPy.
        from conversational.embedders import open_embedder
        from conversational.indexes import check_index, open_index
        from conversational.memory.embedding.identity import InProcessVectors
        from conversational.memory.embedding.vectorizer import Vectorizer
        from conversational.memory.hybrid import HybridRetriever

        model = off_loop(partial(open_embedder, embedder))
        check_index(index)
        if related_cosine is not None and as_fraction(related_cosine, "related_cosine") in (0, 1):
            raise InvalidInputError("related_cosine must lie between 0 and 1. Try 0.3, or 0.5 for the plain cosine.")
        if notes is not None:
            from conversational.memory.notes.noting import open_model
            from conversational.memory.notes.taker import NoteTaker

            note_model = off_loop(partial(open_model, notes))
            if isinstance(location, Backend):
                location.read_notes("")  # Refuses a backend that keeps none.
        super().__init__(location, max_messages=max_messages, cache_mb=cache_mb)
        log, vectorizer = self._log, None
        if model:
            try:
                outside = off_loop(partial(open_index, index, log, in_process=location is None))
            except BaseException:
                log.close()
                raise
            storage = log if isinstance(log, VectorStorage) else InProcessVectors(max(self._cache_bytes, 64 << 20))
            vectorizer = Vectorizer(
                log,
                storage,
                model,
                outside,
                related_cosine,
                transient=location is None or not isinstance(log, VectorStorage),
            )
            vectorizer.worker.when_idle = partial(_prepare_scopes, log, self._scopes)
        self._note_taker = None if notes is None else NoteTaker(log, self._scopes, note_model, vectorizer)
        self._retriever = HybridRetriever(vectorizer, self._note_taker)

    def search(
        self,
        query: str,
        *,
        session_id: Id | None = None,
        user_id: Id | None = None,
        limit: int = 5,
        min_similarity: float = 0.5,
        after: Time | None = None,
        before: Time | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> list[Hit]:
        """The most relevant messages of a session, or of all a user's sessions, best first. The filters are `browse`'s.

        Whatever has been added is found by keyword at once. If the embedder is failing, that is logged, and each
        hit's `cosine` is None.
        """
        session, user = self._ids(session_id, user_id)
        bounds = Bounds.parse(after, before, where)
        request = Request(query, as_count(limit, "limit"), as_fraction(min_similarity, "min_similarity"))
        with self._searching(request, session, user, bounds) as search:
            return search.for_search()

    def take_notes(
        self, *, session_id: Id = UNSET, user_id: Id = UNSET, progress: Progress | None = None, dry_run: bool = False
    ) -> int:
        """Note all the history that has no notes, of everyone unless filtered. Returns the number of the model's calls.

        `progress` gets the calls done and their total, before the first too; without it, a terminal shows a bar.
        `dry_run` only counts them.
        """
        if self._note_taker is None:
            raise InvalidInputError("This memory has no model for notes. Open it with VectorMemory(..., notes=model).")
        needed = self._note_taker.calls_needed(filter_id(session_id, "session_id"), filter_id(user_id, "user_id"))
        calls = sum(needed.values())
        if not dry_run:
            with reporting(f"Noting, in {counted(calls, 'call')}", progress) as report:
                if not self._note_taker.take(needed, report):
                    raise ConversationalError("The model for notes is failing; the log says how. Call again to go on.")
        return calls

    def _profile(self, session_id: Id | None, user_id: Id | None, tokens: int) -> list[Hit]:
        """What matters whatever is asked. Unlike `recall`, this claims no session."""
        session, user = self._ids(session_id, user_id)
        user = user or owner_of(self._log, session or "")
        with self._searching(Request("", 0, 0, tokens), session, user, Bounds()) as search:
            return fit([], [], search.for_turn(), Dates(""), None, tokens).profile

    @contextmanager
    def _searching(self, request: Request, session: str | None, user: str | None, bounds: Bounds) -> Iterator[Search]:
        """A search that is ready to rank, with its scope locked."""
        search, key = self._retriever.start(request), ScopeKey.widest(session, user)
        assert search is not None
        if session and user and self.count(session):
            opening = self._scopes.open_for_turn(self._log, key, session, user)
        else:
            opening = self._scopes.open(self._log, key)
        with opening as scope:
            search.prepare(scope, lambda: scope.lineage.abandoned() | scope.outside(*bounds), Window(), Supplied())
        search.wait(for_turn=False)
        with self._scopes.locked(scope):
            scope.refresh(self._log)  # Another process may have erased something meanwhile.
            yield search


def _prepare_scopes(log: Backend, scopes: ScopeCache, records: Sequence[Record]) -> None:
    """Between turns, take what was just stored into the cache, so that the next turn need not."""
    session_id = records[0].session_id
    scope = scopes.cached(ScopeKey.widest(session_id, owner_of(log, session_id)))
    if scope and scope.index and scope.lock.acquire(blocking=False):
        try:
            with scopes.locked(scope):
                scope.refresh(log)
                scope.index.catch_up()
        finally:
            scope.lock.release()
        for record in records[:2]:
            count_tokens(record.text, stop_above=4000)
