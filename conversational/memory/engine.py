"""What a memory needs in order to rank: the catalogs that it caches, and the work that keeps them complete."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from conversational.backends.store import Store
from conversational.errors import EmbeddingError, StorageError
from conversational.memory.cache import ScopeCache
from conversational.memory.embedding.deriver import Deriver
from conversational.memory.embedding.embedding import Embedding
from conversational.memory.embedding.tasks import reindex
from conversational.memory.keys import ScopeKey
from conversational.memory.notes.vectors import embed_notes
from conversational.memory.progress import Progress, reporting
from conversational.memory.scope import Scope
from conversational.memory.search import SEARCH_WAIT_SECONDS, Search
from conversational.memory.searching import Request
from conversational.memory.shelf import Shelf
from conversational.messages import readable
from conversational.recall.query import load_models
from conversational.recall.secrets import KnownSecrets
from conversational.recall.tokens import count_tokens
from conversational.records import Record

if TYPE_CHECKING:
    from conversational.embedders.base import Embedder
    from conversational.indexes.base import Index

_LEAST_SHELF_BYTES = 64 << 20


class Engine:
    """With no embedder, it goes by words alone. `transient` vectors end with this process."""

    def __init__(
        self,
        log: Store,
        cache_bytes: int,
        embedder: Embedder | None = None,
        index: Index | None = None,
        related_cosine: float | None = None,
        transient: bool = False,
        redact: Callable[[str], str] = str,
    ) -> None:
        load_models()
        self.shelf = Shelf(log, max(cache_bytes, _LEAST_SHELF_BYTES))
        self.embedding = Embedding(self.shelf, embedder, index, related_cosine, transient, redact) if embedder else None
        self.deriver = Deriver(self.shelf, self.embedding, self._catch_up)
        self.scopes = ScopeCache(cache_bytes, self._new_scope)

    def search(self, key: ScopeKey, request: Request, *, for_turn: bool, beside: Search | None = None) -> Search:
        """It begins to embed the query, and returns at once."""
        return Search(self, key, request, for_turn=for_turn, beside=beside)

    @contextmanager
    def open(self, key: ScopeKey) -> Iterator[Scope]:
        """The scope, locked and up to date. What it finds unfinished is queued."""
        with self.scopes.open(key) as scope:
            self._refresh(scope)
            if scope.unfinished:
                self.deriver.put(scope.unfinished.values(), key.user_id or key.session_id or "")
            if scope.notes:
                self.embed_notes_later(scope.notes.unembedded)
            yield scope

    def secrets_of(self, key: ScopeKey) -> KnownSecrets:
        with self.scopes.open(key) as scope:
            self._refresh(scope)
            return KnownSecrets(scope.catalog)

    def check(self) -> None:
        """Raise if recall is bound to fail. An embedder or a server that is down now is for each turn to report."""
        if self.embedding:
            with suppress(EmbeddingError, StorageError, TimeoutError):
                self.embedding.finish(self.embedding.begin(""), SEARCH_WAIT_SECONDS)

    def erased(self, keys: Collection[ScopeKey], records: Sequence[Record]) -> None:
        """Let go of records that this process has erased, or whose text it has replaced."""
        self.deriver.discard([record.seq for record in records])
        for key in keys:
            with self.scopes.cached(key) as scope:
                if scope:
                    scope.discard(records)
                    if not len(scope.catalog):
                        self.scopes.evict(key)

    def copied(self, originals: Sequence[Record], copies: Sequence[Record]) -> None:
        """Give copied records their originals' analyses, rather than paying for them again."""
        space, copy_of = self.shelf.space(), {copy.id: readable(copy) for copy in copies}
        drafts = self.shelf.drafts(space, [readable(record) for record in originals]) if space else []
        pairs = zip(originals, drafts, strict=False)
        if done := {copy_of[record.id]: draft.analysis for record, draft in pairs if draft.analysis.is_embedded}:
            self.shelf.write(space, done)

    def reindex(self, progress: Progress | None) -> int:
        if not self.embedding:
            return 0
        with reporting("Embedding", progress) as report:
            count = reindex(self.shelf.log, self.shelf, self.embedding, report)
        noted = [session.session_id for session in self.shelf.log.sessions() if session.note_writes]
        for _ in embed_notes(self.shelf.log, self.embedding, noted):
            pass
        return count

    def embed_notes_later(self, session_ids: Collection[str]) -> None:
        if self.embedding and session_ids and self.shelf.log.keeps_vectors:
            chore = embed_notes(self.shelf.log, self.embedding, sorted(session_ids))
            self.deriver.do_later(f"notes of {min(session_ids)}", chore)

    def close(self) -> None:
        try:
            self.deriver.close()
        finally:
            self.scopes.clear()

    def _new_scope(self, key: ScopeKey) -> Scope:
        has_index = self.embedding is not None and self.embedding.index is not None
        return Scope(key, self.shelf, uses_vectors=self.embedding is not None, holds_all=not has_index)

    def _refresh(self, scope: Scope) -> None:
        scope.refresh(space := self.shelf.space())
        if self.embedding and space:
            scope.catalog.use_judge(self.embedding.calibration.judge(space))

    def _catch_up(self, records: Sequence[Record]) -> None:
        """Between turns, take what was just derived into the cache, so that the next turn need not."""
        session_id = records[0].session_id
        with self.scopes.cached(ScopeKey.widest(session_id, self.shelf.log.owner_of(session_id)), wait=False) as scope:
            if scope:
                self._refresh(scope)
                scope.catalog.prepare()
                for record in records[:2]:
                    count_tokens(record.text, stop_above=4000)
