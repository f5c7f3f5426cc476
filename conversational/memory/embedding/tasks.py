"""One record's way from its text to a kept analysis; and all records' again, for another embedder."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from conversational.backends.store import Store
from conversational.errors import EmbeddingError, RateLimitedError, StorageError, describe
from conversational.memory.embedding.embedding import Embedding
from conversational.memory.outside import passage_vectors
from conversational.memory.progress import Progress
from conversational.memory.shelf import BATCH, Shelf, Space
from conversational.messages import readable
from conversational.recall.columns import Vectors
from conversational.recall.items import Analysis, texts_to_embed
from conversational.records import UNREADABLE, Record

_LONG_CHARS = 16_000
_REINDEX_RATE_LIMITS = 8


@dataclass
class Task:
    """One record to derive. A long one is embedded over several batches, and `vectors` has those made so far."""

    record: Record
    owner: str
    analysis: Analysis | None = None
    texts: list[str] = field(default_factory=list)
    vectors: list[Vectors] = field(default_factory=list)
    is_done: bool = False
    # Why the embedder has refused its text, or why an index has not taken its vectors.
    refusal: str | None = None
    warning: str | None = None
    # When a recall first waited for it.
    awaited_since: float | None = None

    @property
    def remaining(self) -> list[str]:
        return self.texts[len(self.vectors) :]


def advance(
    tasks: Sequence[Task],
    shelf: Shelf,
    embedding: Embedding | None,
    warn: Callable[[str], None],
    space: Space | None = None,
) -> None:
    """Embed what these lack, or a slice of a long one, and keep those that are then complete.

    `space` is given for a reindex. Otherwise it is the stored one, or a new one if there is none.
    """
    is_reindex = space is not None
    space = space or (embedding.identity.confirm() if embedding else None)
    _begin([task for task in tasks if task.analysis is None], shelf, space, embedding)
    tasks = [task for task in tasks if not task.is_done]
    if embedding:
        wanted = [_next_texts(task, embedding) for task in tasks]
        made = embedding.embed([text for texts in wanted for text in texts])
        sizes = {len(vector) for vector in made.values() if not isinstance(vector, EmbeddingError)}
        if sizes:
            space = (
                embedding.identity.fitting(space, sizes) if space and is_reindex else embedding.identity.require(*sizes)
            )
        for task, texts in zip(tasks, wanted, strict=True):
            task.refusal = None
            for result in map(made.__getitem__, texts):
                if isinstance(result, EmbeddingError):
                    task.refusal = task.warning = describe(result)
                    warn(task.refusal)
                    break
                task.vectors.append(result)
    if embedding and space:  # Before any vector is kept, so that none is judged on another model's scale.
        for _ in embedding.calibration.measure_scale(space):
            pass
    if complete := [task for task in tasks if not task.remaining]:
        _keep(complete, shelf, embedding, space, warn)


def reindex(log: Store, shelf: Shelf, embedding: Embedding, progress: Progress) -> int:
    """Fill a new space, then switch to it. An interrupted run leaves its space on record, and the next goes on."""
    identity, old = embedding.identity, shelf.space()
    embedding.embedder.read_files_as(None)
    space = shelf.space("next_embedder")
    if space is None or space == old or not identity.is_mine(space):
        space = identity.describe(len(identity.probe(again=True)))
        shelf.set_setting("next_embedder", space.dumps())
    sessions = log.sessions()
    total, done = sum(session.messages for session in sessions), 0
    for session in sessions:
        batch, chars = list[Task](), 0
        records = log.read(session.session_id)
        for record in records:
            batch.append(Task(readable(record), ""))
            chars += len(record.text)
            if chars >= embedding.embedder.batch_chars or len(batch) == BATCH or record is records[-1]:
                _finish(batch, shelf, embedding, space)
                done, batch, chars = done + len(batch), [], 0
                progress(done, max(total, done))
    shelf.set_setting("embedder", space.dumps())
    identity.current = space
    if embedding.index and old:
        embedding.index.drop(old.name)
    return done


def _finish(tasks: Sequence[Task], shelf: Shelf, embedding: Embedding, space: Space) -> None:
    rate_limits = 0
    while not all(task.is_done for task in tasks):
        try:
            advance(tasks, shelf, embedding, lambda error: None, space)
        except RateLimitedError as error:
            if (rate_limits := rate_limits + 1) > _REINDEX_RATE_LIMITS:
                raise
            time.sleep(min(error.retry_after or 2**rate_limits / 8, 60))
        if refusal := next((task.refusal for task in tasks if task.refusal), None):
            raise EmbeddingError(refusal)


def _begin(tasks: Sequence[Task], shelf: Shelf, space: Space | None, embedding: Embedding | None) -> None:
    """Another process, or an earlier release, may have done some or all of the work."""
    for task, draft in zip(tasks, shelf.drafts(space, [task.record for task in tasks]), strict=True):
        task.analysis, task.vectors = draft.analysis, list(draft.vectors)
        if embedding and not draft.analysis.is_embedded:  # It may have been stored before `redact` was set.
            task.texts = texts_to_embed(task.record, draft.analysis, embedding.redact)
        task.is_done = (draft.is_kept and not task.texts) or task.record.role == UNREADABLE


def _next_texts(task: Task, embedding: Embedding) -> list[str]:
    """All that it lacks; or a slice, if it is long, so that other work gets in between."""
    texts = task.remaining
    if len(task.record.text) <= _LONG_CHARS or not texts:
        return texts
    return texts[: max(1, embedding.batcher.batch_chars(is_shared=True) // len(texts[0]))]


def _keep(
    tasks: Sequence[Task], shelf: Shelf, embedding: Embedding | None, space: Space | None, warn: Callable[[str], None]
) -> None:
    analyses = {}
    for task in tasks:
        assert task.analysis is not None
        analyses[task.record] = task.analysis.with_vectors(np.stack(task.vectors)) if task.vectors else task.analysis
    kept = shelf.write(space, analyses)
    for task in tasks:
        task.is_done = True
        if embedding and task.record.role == "user":
            embedding.check_language(task.record.text)
    passages = {(r.session_id, r.seq): analyses[r] for r in kept if analyses[r].vectors}
    if embedding and embedding.index and space and passages:
        try:
            embedding.index.add(space.name, {place: passage_vectors(analysis) for place, analysis in passages.items()})
        except StorageError as error:  # Each scope reconciles the index with the log when it is searched.
            tasks[0].warning = describe(error)
            warn(describe(error))
