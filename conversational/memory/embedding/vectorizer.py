"""Make vectors: a query's at once, the log's in the background, or all of them anew."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial

from conversational.backends.base import Backend, VectorStorage, holding
from conversational.embedders.base import Embedder
from conversational.errors import EmbeddingError, RateLimitedError, StorageError, describe
from conversational.indexes.base import Index
from conversational.memory.embedding.batches import Batcher
from conversational.memory.embedding.calibration import Calibration
from conversational.memory.embedding.identity import Space, Spaces
from conversational.memory.embedding.queue import Task
from conversational.memory.embedding.worker import Outcome, Worker
from conversational.memory.progress import Progress
from conversational.messages import readable
from conversational.recall.columns import Vectors
from conversational.recall.passages import is_searchable, passage_spans
from conversational.recall.statements.sentences import embedded_texts
from conversational.records import Record

logger = logging.getLogger("conversational")

CLOSE_SECONDS = 5.0
# Fewer statements than this all fit in a profile, so judging them by their words is enough.
WORTH_A_JUDGE = 40

_REMEMBERED_QUERIES = 256
# A longer backlog is left in the log, to be found when its scopes are used or flushed.
_MAX_BACKLOG = 50_000
_LONG_CHARS = 16_000
_REINDEX_RECORDS = 500
_REINDEX_RATE_LIMITS = 8


class Vectorizer:
    """Owns one memory's embedder, its background worker, and its index, if it has one.

    `transient` vectors end with this process, so their part of the index is removed on closing.
    """

    def __init__(
        self,
        log: Backend,
        storage: VectorStorage,
        embedder: Embedder,
        index: Index | None,
        related_cosine: float | None,
        *,
        transient: bool,
    ) -> None:
        self._log, self._embedder, self._index, self._transient = log, embedder, index, transient
        self.spaces = Spaces(storage, embedder)
        self.worker = Worker(self._embed_tasks, self._batch_chars, self.warn)
        self._batcher = Batcher(embedder, lambda: self.worker.stopped)
        self.calibration = Calibration(self.spaces, self._batcher, related_cosine)
        # How long the last query took.
        self.query_seconds = math.inf
        # By the text's hash. A turn's question is embedded as a query, and need not be again as a document.
        self._queries: dict[int, Vectors] = {}
        self._warned: set[str] = set()
        self._overflowed: dict[str, str] = {}
        self._users_messages = 0

    @property
    def index(self) -> Index | None:
        return self._index if self._index is not None and self._index.usable else None

    def warn(self, error: str) -> None:
        """Log each kind of trouble once, until vectors are made again."""
        if error not in self._warned:
            self._warned.add(error)
            logger.warning("Vector search is degraded, and will catch up when it can. %s", error)

    def embed_query(self, text: str) -> Vectors:
        started, self.query_seconds = time.monotonic(), math.inf
        with self.worker.yielding():
            vector: Vectors = self._embedder.embed([text], query=True)[0]
        self.query_seconds = time.monotonic() - started
        self.spaces.require(len(vector))
        if len(self._queries) > _REMEMBERED_QUERIES:
            self._queries.clear()
        self._queries[hash(text)] = vector
        return vector

    def embed_now(self, texts: Sequence[str]) -> tuple[Space, Vectors]:
        """For a caller that is itself in the background."""
        self.spaces.confirm()
        vectors = self._embedder.embed(texts)
        return self.spaces.require(vectors.shape[1]), vectors

    def queue(self, records: Sequence[Record], owner: str) -> None:
        if len(self.worker) > _MAX_BACKLOG:
            self._overflowed.update((record.session_id, owner) for record in records)
        else:
            self.worker.put([record for record in records if is_searchable(record)], owner)

    def embed_again(self, record: Record, owner: str) -> None:
        """For a new text. Vectors that are stored under its `seq` meanwhile could be the old text's."""
        if is_searchable(record):
            self.worker.put([record], owner, texts=embedded_texts(record))

    def ensure_judge(self, space: Space) -> None:
        if self.calibration.judge(space) is None:
            self.worker.do_later(partial(self.calibration.fit_judge, space))

    def forget(self, seqs: Collection[int]) -> None:
        self.worker.discard(seqs)
        self._queries.clear()
        self.spaces.discard(seqs)
        try:
            if self.index and seqs and (space := self.spaces.stored()):
                self.index.remove(space.name, seqs)
        except StorageError as error:
            logger.warning("The index still holds vectors of deleted messages; reindex() removes them. %s", error)

    def flush(self, log: Backend) -> bool:
        while self.worker.drain():
            if not self._overflowed:
                return True
            session_id, owner = self._overflowed.popitem()
            self.queue(log.read(session_id), owner)
        return False

    def close(self) -> None:
        try:
            if not self.worker.error:  # A failing embedder is not worth the wait; the next process catches up.
                self.worker.drain(CLOSE_SECONDS)
        finally:
            self.worker.stop(1)
            if self.index and self.spaces.current and self._transient:
                with suppress(StorageError):
                    self.index.drop(self.spaces.current.name)
            if self._index:
                self._index.close()

    def copy(self, sources: Sequence[Record], copies: Sequence[Record]) -> None:
        """Give copied records their originals' vectors, rather than paying for them again."""
        if space := self.spaces.stored():
            vectors = self.spaces.read(space, [record.seq for record in sources])
            by_id = {record.id: vectors[record.seq] for record in sources if record.seq in vectors}
            self.spaces.write(space, {record.seq: by_id[record.id] for record in copies if record.id in by_id})

    def reindex(self, backend: Backend, progress: Progress) -> int:
        """Fill a new space, then switch to it. An interrupted run leaves its space on record, and the next goes on."""
        storage, old = self.spaces.storage, self.spaces.stored()
        self._embedder.use_model_files(True)
        space = self.spaces.stored("next_embedder")
        if space is None or space == old or not self.spaces.is_mine(space):
            space = self.spaces.describe(len(self.spaces.probe(again=True)))
            storage.set_setting("next_embedder", space.dumps())
        sessions = backend.sessions()
        total, done = sum(session.messages for session in sessions), 0
        for session in sessions:
            for batch in _record_batches(backend.read(session.session_id), self._embedder.batch_chars):
                tasks = self._begin([Task(record, "") for record in batch if is_searchable(record)], space)
                texts = list(dict.fromkeys(text for task in tasks for text in _remaining(task)))
                made = dict(zip(texts, self._embed_patiently(texts), strict=True))
                for task in tasks:
                    task.vectors += [made[text] for text in _remaining(task)]
                self._keep(space, tasks)
                done += len(batch)
                progress(done, max(total, done))
        storage.set_setting("embedder", space.dumps())
        self.spaces.current = space
        if self.index and old:
            self.index.drop(old.name)
        return done

    def _embed_patiently(self, texts: Sequence[str]) -> list[Vectors]:
        for attempt in range(_REINDEX_RATE_LIMITS):
            try:
                return self._batcher.embed_all(texts)
            except RateLimitedError as error:
                time.sleep(min(error.retry_after or 2**attempt / 4, 60))
        return self._batcher.embed_all(texts)

    def _batch_chars(self, is_shared: bool) -> int:
        return self._batcher.slice_chars if is_shared else self._embedder.batch_chars

    def _begin(self, tasks: Sequence[Task], space: Space | None) -> list[Task]:
        """Those that have work left. Another process, or an earlier release, may have made some or all vectors."""
        fresh = [task for task in tasks if task.texts is None]
        stored = self.spaces.read(space, [task.record.seq for task in fresh]) if space else {}
        for task in fresh:
            task.texts = embedded_texts(task.record)
            kept = stored.get(task.record.seq)
            if kept is not None and len(kept) in (len(task.texts), len(passage_spans(task.record.text))):
                task.vectors = list(kept)
        return [task for task in tasks if _remaining(task)]

    def _embed_tasks(self, batch: Sequence[Task]) -> Outcome:
        tasks = self._begin(batch, self.spaces.confirm())
        wanted = {task.record.seq: self._next_texts(task) for task in tasks}
        made = self._embed(list(dict.fromkeys(text for texts in wanted.values() for text in texts)))
        vectors = [result for result in made.values() if not isinstance(result, EmbeddingError)]
        space = self.spaces.require(*{len(vector) for vector in vectors}) if vectors else None
        refused, error = [], None
        for task in tasks:
            for result in map(made.__getitem__, wanted[task.record.seq]):
                if isinstance(result, EmbeddingError):
                    refused.append(task)
                    error = describe(result)
                    break
                task.vectors.append(result)
        if space:
            finished = [task for task in tasks if not _remaining(task) and self.worker.is_wanted(task)]
            self._keep(space, finished)
            self._users_messages += sum(task.record.role == "user" for task in finished)
            if self._users_messages >= WORTH_A_JUDGE:
                self.ensure_judge(space)
        set_aside = {task.record.seq for task in refused}
        return Outcome(
            [task for task in tasks if _remaining(task) and task.record.seq not in set_aside], refused, error
        )

    def _next_texts(self, task: Task) -> list[str]:
        """All that it lacks; or a slice, if it is long, so that other work gets in between."""
        texts = _remaining(task)
        if len(task.record.text) <= _LONG_CHARS:
            return texts
        return texts[: max(1, self._batcher.slice_chars // len(texts[0]))]

    def _embed(self, texts: Sequence[str]) -> dict[str, Vectors | EmbeddingError]:
        made: dict[str, Vectors | EmbeddingError] = {
            text: vector for text in texts if (vector := self._queries.pop(hash(text), None)) is not None
        }
        if made and not self.spaces.is_symmetric():
            made = {}
        missing = [text for text in texts if text not in made]
        return made | dict(zip(missing, self._batcher.embed(missing), strict=True))

    def _keep(self, space: Space, tasks: Sequence[Task]) -> None:
        if not tasks:
            return
        vectors = {task.record.seq: self.spaces.stacked(space, task.vectors) for task in tasks}
        try:
            with holding(self._log, [task.record for task in tasks]) as current:
                # Another process may have edited a text since it was read.
                texts = {record.seq: readable(record).text for record in current}
                records = [task.record for task in tasks if texts.get(task.record.seq) == task.record.text]
                self.spaces.write(space, {record.seq: vectors[record.seq] for record in records})
        except StorageError:
            for task in tasks:
                task.texts, task.vectors = None, []  # So that they are not taken for finished.
            raise
        try:
            if self.index and records:
                passages = {(r.session_id, r.seq): vectors[r.seq][: len(passage_spans(r.text))] for r in records}
                self.index.add(space.name, passages)
            self._warned.clear()
        except StorageError as error:
            self.warn(describe(error))  # Each scope reconciles the index with the log when it is searched.


def _remaining(task: Task) -> list[str]:
    return (task.texts or [])[len(task.vectors) :]


def _record_batches(records: Sequence[Record], chars: int) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.text)
        if size >= chars or len(batch) == _REINDEX_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
