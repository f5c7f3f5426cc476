"""One query's way from its text to hits and a profile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from conversational.clock import Clock
from conversational.display import counted
from conversational.errors import NOT_READABLE, STILL_EMBEDDING, EmbeddingError, StorageError, describe
from conversational.memory import outside
from conversational.memory.finding import Finding
from conversational.memory.keys import ScopeKey
from conversational.memory.masks import Masks, masks_of
from conversational.memory.scope import Scope
from conversational.memory.searching import Limits, Request
from conversational.recall.columns import Vectors, best_of
from conversational.recall.items import DAMAGED
from conversational.recall.layout import Layout
from conversational.recall.query import gist, read_query
from conversational.recall.rank import Asked, Reading, rank

if TYPE_CHECKING:
    from conversational.memory.embedding.embedding import Pending
    from conversational.memory.engine import Engine

# How long a call waits for new messages' vectors, or for the check that the embedder is the one that made the stored
# ones. Past it, keywords serve. A query's own vector is always waited for.
RECALL_WAIT_SECONDS = 2.0
SEARCH_WAIT_SECONDS = 10.0

# Beside an outside index, at least so many messages are measured for their meaning, and as many for their keywords.
_POOL = 100
# Fewer sentences than this all fit in a profile, so judging them by their words is enough.
_WORTH_A_JUDGE = 40


class _Prepared(NamedTuple):
    """The query, read against one state of the catalog."""

    layout: Layout
    limits: Limits
    masks: Masks
    reading: Reading


class Search:
    """Three steps, so that no lock is held while an embedder is waited for.

    The query starts to embed on construction. `prepare` meanwhile loads the scope and does all that needs no vector,
    and then waits. Inside `locked`, `find` ranks. It shares the vector of any search that it is `beside`.
    """

    def __init__(
        self, engine: Engine, key: ScopeKey, request: Request, *, for_turn: bool, beside: Search | None = None
    ) -> None:
        self._engine, self._key, self._request, self._for_turn = engine, key, request, for_turn
        self._text = gist(request.text)
        needs_vector = bool((request.limit and self._text) or request.profile_tokens)
        self.is_needed = needs_vector or request.wants_actions
        self.errors: list[str] = []
        self._prepared: _Prepared | None = None
        self._vector: Vectors | None = None
        self._subject: Vectors | None = None
        self._awaited: list[int] = []
        self._embedding: Pending | None = beside._embedding if beside else None
        if engine.embedding and not beside:
            self._embedding = engine.embedding.begin(self._text if needs_vector else "")

    def prepare(self, limits: Limits) -> None:
        engine = self._engine
        if self.is_needed:
            with self.locked() as scope:
                prepared = self._read(scope, limits)
                if prepared and scope.unembedded:
                    rows = scope.catalog.rows_of(scope.unembedded)
                    self._awaited = scope.catalog.messages["seq"][rows[~prepared.masks.hidden[rows]]].tolist()
                    self._awaited += scope.unembedded.intersection(
                        record.seq for record in prepared.reading.query.context
                    )
        if not engine.embedding or not self._embedding:
            return
        patience = RECALL_WAIT_SECONDS if self._for_turn else SEARCH_WAIT_SECONDS
        try:
            self._vector = engine.embedding.finish(self._embedding, patience)
        except TimeoutError:
            self.errors.append(f"{STILL_EMBEDDING} The embedder is slow to answer, so all went by keyword alone.")
        except EmbeddingError as error:
            self._degrade(describe(error))
        if self._vector is not None:
            engine.deriver.worker.retry_now()
            if self._prepared and self._prepared.reading.query.subject:
                with suppress(EmbeddingError):  # The query's own vector will do.
                    self._subject = engine.embedding.embed_query(self._prepared.reading.query.subject)
            if self._awaited:
                engine.deriver.wait_for(self._awaited, patience, once=self._for_turn)

    @contextmanager
    def locked(self) -> Iterator[Scope]:
        """The scope as it is now. Another process may have erased something since the last look."""
        with self._engine.open(self._key) as scope:
            yield scope

    def find(self, scope: Scope, limits: Limits) -> Finding | None:
        """None if no message may come back."""
        if damaged := int((scope.catalog.messages["role"] == DAMAGED).sum()):
            self.errors.append(f"{NOT_READABLE} {counted(damaged, 'message')} left out.")
        if not (prepared := self._read(scope, limits)):
            return None
        asked = self._asked(scope, prepared)
        ranking = rank(prepared.reading, asked)
        return Finding(scope, self._request, limits, prepared.masks, ranking, asked)

    def _read(self, scope: Scope, limits: Limits) -> _Prepared | None:
        """It is read again if the scope or the limits have changed."""
        catalog, prepared = scope.catalog, self._prepared
        if prepared and prepared.layout is catalog.layout and prepared.limits is limits:
            return prepared
        self._prepared, masks = None, masks_of(catalog, limits)
        if not masks.hidden[catalog.layout.order].all():
            clock = Clock(self._request.zone, catalog.layout.latest_offset, self._request.now)
            query = read_query(self._text, catalog, clock, limits.window.last_turn)
            self._prepared = _Prepared(catalog.layout, limits, masks, Reading(catalog, query, masks.hidden))
        return self._prepared

    def _asked(self, scope: Scope, prepared: _Prepared) -> Asked | None:
        embedding, deriver = self._engine.embedding, self._engine.deriver
        if not embedding or self._vector is None:
            return None
        if lacking := scope.unembedded.intersection(self._awaited):
            slow = f"{STILL_EMBEDDING} {counted(len(lacking), 'message')} went by keyword alone."
            self.errors.append(deriver.error or slow)
        if not scope.space or scope.space.dimensions != len(self._vector):
            return None
        if self._request.profile_tokens and not scope.catalog.judge and prepared.layout.is_told.sum() >= _WORTH_A_JUDGE:
            deriver.do_later("judge", embedding.calibration.fit_judge(scope.space))
        if (scale := embedding.calibration.scale(scope.space)) is None:
            deriver.do_later("scale", embedding.calibration.measure_scale(scope.space))
        asked = Asked(self._vector, self._subject) if scale is None else Asked(self._vector, self._subject, scale)
        return asked._replace(lent=self._lent(scope, prepared, self._vector)) if embedding.index else asked

    def _lent(self, scope: Scope, prepared: _Prepared, vector: Vectors) -> tuple[np.ndarray, np.ndarray]:
        assert self._engine.embedding and self._engine.embedding.index
        shelf, hidden, count = self._engine.shelf, prepared.masks.hidden, max(_POOL, 6 * self._request.limit)
        try:
            rows = outside.nearest_rows(self._engine.embedding.index, shelf, scope, vector, count, hidden)
        except StorageError as error:
            self._degrade(f"{describe(error)} Searched without the index.")
            rows = np.flatnonzero(~hidden)
        by_keywords = best_of(np.where(hidden, -np.inf, prepared.reading.matches.in_message[:-1]), count)
        around = [nearby[rows[: _POOL // 10]] for nearby in prepared.layout.nearby]
        return outside.lent_vectors(shelf, scope, np.concatenate([rows, by_keywords, *around]))

    def _degrade(self, error: str) -> None:
        self.errors.append(error)
        self._engine.deriver.warn(error)
