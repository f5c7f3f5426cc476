"""Note one batch: claim it, call the model, and keep the result if nothing that it read was erased meanwhile."""

from __future__ import annotations

import base64
import contextvars
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable
from langsmith import tracing_context

from conversational.backends.mirror import Mirror
from conversational.backends.store import Store
from conversational.concurrency import in_background
from conversational.errors import ConversationalError, InvalidInputError, describe
from conversational.memory.embedding.embedding import Embedding
from conversational.memory.keys import ScopeKey
from conversational.memory.notes.batches import Batch
from conversational.memory.notes.request import NoteRequest
from conversational.memory.notes.rows import Row, StoredNote, read_rows
from conversational.memory.notes.transcript import Transcript
from conversational.messages import text_of

# A claim is renewed while the model works. One that lapses was a killed worker's, and another takes it over.
CLAIM_SECONDS, RENEW_SECONDS = 10.0, 3.0
MODEL_SECONDS = 180.0
_POLL_SECONDS = 0.1


def open_model(model: BaseChatModel | str) -> Runnable[Any, Any]:
    if isinstance(model, Runnable):
        return model
    if not isinstance(model, str):
        raise InvalidInputError("notes must be a LangChain chat model, or a name such as 'openai:gpt-4.1-mini'.")
    from langchain.chat_models import init_chat_model

    try:
        return init_chat_model(model)
    except Exception as error:  # Each provider has its own.
        raise InvalidInputError(
            f"The model for notes could not be set up ({describe(error)}). Write provider:model, install that "
            "provider's LangChain package, and set its key."
        ) from error


class BatchNoter:
    """A row is claimed, renewed and finished in the same transactions as erasure uses, so the two cannot cross."""

    def __init__(
        self,
        log: Store,
        mirror: Mirror,
        model: Runnable[Any, Any],
        embedding: Embedding | None,
        is_stopped: Callable[[], bool],
    ) -> None:
        self._log, self._mirror, self._model, self._embedding = log, mirror, model, embedding
        self._is_stopped = is_stopped

    def note(self, key: ScopeKey, batch: Batch) -> bool:
        """False if another worker is on this scope, or it has changed, so that nothing was kept."""
        if not (claimed := self._claim(key, batch)):
            return False
        request, claim = claimed
        finished = None
        try:
            if (reply := self._call(request.messages(), partial(self._replace, key, claim, claim))) is not None:
                notes, depends_on = request.read_reply(reply)
                space = self._embed(notes)
                finished = Row(claim.id, claim.session_id, claim.covers, depends_on, notes, time.time(), space)
        finally:
            is_kept = self._replace(key, claim, finished)
        return is_kept and finished is not None

    def _claim(self, key: ScopeKey, batch: Batch) -> tuple[NoteRequest, Row] | None:
        """One claim at a time in a scope, so that each batch sees the facts of the one before."""
        log, session_id, covers = self._log, batch.records[0].session_id, [record.seq for record in batch.records]
        transcript = Transcript(log, self._mirror, key)
        if any(transcript.find(session_id, record.seq) != record for record in batch.records):
            return None
        notebook = transcript.notebook
        in_view = notebook.rows_in_view(transcript.abandoned)
        if any(row.worker and row.expires > time.time() for row in notebook.rows):
            return None
        if any(not set(covers).isdisjoint(row.covers) for row in in_view):
            return None
        # Lapsed claims, and rows that reach into an abandoned branch.
        kept = {row.id for row in in_view}
        stale = [row for row in notebook.rows if row.id not in kept and row.covers]
        request, summaries = NoteRequest.of(transcript, batch), dict(transcript.summaries)
        held = {name: len(records) for name, records in transcript.sessions.items()}
        claim = Row(uuid4().hex, session_id, covers, request.may_depend_on, worker=uuid4().hex)
        claim.expires = time.time() + CLAIM_SECONDS
        with log.transaction(key.user_id, key.session_id):
            now = {s.session_id: s for s in log.sessions(session_id=key.session_id, user_id=key.user_id)}
            for name, then in summaries.items():
                summary = now.get(name)
                if summary is None or (summary.edits, summary.note_writes) != (then.edits, then.note_writes):
                    return None
                # Turns may have been added since, but none erased.
                is_whole = (summary.messages, summary.last_seq) == (held.get(name, 0), then.last_seq)
                if not is_whole and summary.messages != then.messages + len(log.read(name, then.last_seq)):
                    return None
            if any(summary.note_writes for name, summary in now.items() if name not in summaries):
                return None
            for row in stale:
                log.write_note(row.session_id, row.id, None)
            log.write_note(session_id, claim.id, claim.dumps())
        return request, claim

    def _replace(self, key: ScopeKey, claim: Row, row: Row | None) -> bool:
        """Put a row in the claim's place, or none. False if the claim has been erased, or taken over."""
        with self._log.transaction(key.user_id, claim.session_id):
            if not any(held.id == claim.id for held in read_rows(self._log, claim.session_id)):
                return False
            if row and row.worker:
                row = replace(row, expires=time.time() + CLAIM_SECONDS)
            self._log.write_note(claim.session_id, claim.id, row.dumps() if row else None)
        return True

    def _call(self, messages: list[BaseMessage], renew: Callable[[], bool]) -> str | None:
        """None if the claim is lost, or the memory is closed, before the model answers."""
        reply, started = in_background(partial(_ask, self._model, messages)), time.monotonic()
        renewed = started
        while not wait([reply], _POLL_SECONDS).done:
            if self._is_stopped():
                return None
            if time.monotonic() - started > MODEL_SECONDS:
                raise TimeoutError
            if time.monotonic() - renewed > RENEW_SECONDS:
                if not renew():
                    return None
                renewed = time.monotonic()
        return reply.result()

    def _embed(self, notes: Sequence[StoredNote]) -> str:
        """Give the notes their vectors, and return the space's id. Without them, they are chosen by their words."""
        if self._embedding and notes:
            with suppress(ConversationalError):
                self._embedding.identity.confirm()
                vectors = self._embedding.embedder.embed([note.text for note in notes])
                space = self._embedding.identity.require(vectors.shape[1])
                for note, vector in zip(notes, vectors, strict=True):
                    note.vector = base64.b64encode(vector.astype("<f2").tobytes()).decode()
                return space.id
        return ""


def _ask(model: Runnable[Any, Any], messages: list[BaseMessage]) -> str:
    """In a context of its own, so that no turn's stream or trace sees it."""

    def invoke() -> Any:
        with tracing_context(enabled=False):
            return model.invoke(messages)

    reply = contextvars.Context().run(invoke)
    return text_of(reply) if isinstance(reply, BaseMessage) else str(reply)
