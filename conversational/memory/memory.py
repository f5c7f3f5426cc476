"""`Memory`: the log, the recent window and pins."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import date, datetime
from typing import Any, NoReturn, Self
from uuid import UUID, uuid4

from langchain_core.messages import BaseMessage

from conversational import display
from conversational.backends import Backend, Location, open_backend
from conversational.clock import Clock, as_zone, at_offset
from conversational.concurrency import in_thread
from conversational.errors import InvalidInputError, MemoryRecallError, StorageError, describe, failures
from conversational.inputs import UNSET, as_count, as_id, as_timestamp, filter_id, offset_of, optional_id, storable
from conversational.memory import erasure, transfer
from conversational.memory.cache import Scope, ScopeCache
from conversational.memory.progress import Progress
from conversational.memory.retriever import ProfileOnlyRetriever, Request, Retriever
from conversational.messages import MAX_TEXT_CHARS, Annotations, annotations_of, as_messages, to_message, to_record
from conversational.options import Options
from conversational.recall.branches import Branch
from conversational.recall.budget import OVER_BUDGET, Retrieved, fit
from conversational.recall.prompt import dates_of
from conversational.recall.window import FORK_MARK, Supplied, recent_window
from conversational.records import Dropped, Hit, Recall, Record, Session, Turn

logger = logging.getLogger("conversational")

Id = str | int | UUID
Time = datetime | date | str | float


# The session and branch of the turn that a wrapper is storing. Not an argument, which an overridden `add` could drop.
storing: ContextVar[tuple[str | None, Branch | None]] = ContextVar("conversational_storing", default=(None, None))


class Memory:
    """What `VectorMemory` and `SimpleMemory` share. Safe to use from many threads, and across `fork()`.

    A wrapped agent reads only through `recall` and writes only through `add`. Override those two to use a service.
    """

    _backend: Backend | None = None
    _retriever: Retriever = ProfileOnlyRetriever()

    def __init__(self, location: Location = None, *, max_messages: int | None = None, cache_mb: int = 256) -> None:
        self._max_messages = None if max_messages is None else as_count(max_messages, "max_messages", least=1)
        self._cache_bytes = as_count(cache_mb, "cache_mb") << 20
        self._scopes = ScopeCache(self._cache_bytes)
        self._backend = open_backend(location)

    def add(self, messages: Any, *, session_id: Id, user_id: Id | None = None, at: Time | None = None) -> Turn:
        """Store one turn, atomically and durably. A message whose id the session already has is not stored again."""
        session, user = as_id(session_id, "session_id"), optional_id(user_id, "user_id")
        when = round(time.time(), 6) if at is None else as_timestamp(at, "at")
        wrapped = storing.get()[0] == session
        branch = storing.get()[1] if wrapped else None
        turn_id = uuid4().hex
        annotations = Annotations(offset_of(at))
        records = [to_record(m, session, turn_id, when, str(branch or ""), annotations) for m in as_messages(messages)]
        if not records:
            raise InvalidInputError("messages is empty. Pass at least one message.")
        if branch:
            records = self._renamed_for_fork(records, user, branch)
        stored = self._append(session, user, records)
        if wrapped and stored and stored[0].role == "user" and stored[-1].id != records[-1].id:
            # A new question was answered under an old id, by a model's cache or a constant message.
            stored += self._append(session, user, [records[-1]._replace(id=str(uuid4()))])
        if not stored:
            earlier = (record for record in self._log.read(session) if record.id == records[-1].id)
            turn_id, when = next(((record.turn_id, record.at) for record in earlier), (turn_id, when))
        return Turn(
            turn_id, session, user, at_offset(when, annotations.offset), [to_message(record) for record in stored]
        )

    def recall(self, query: str, *, session_id: Id, user_id: Id | None = None, **options: Any) -> Recall:
        """What a turn that asks `query` would get. Takes `with_memory`'s options.

        `messages=` names messages that the agent will have anyway; they are not recalled again.
        """
        messages = as_messages(options.pop("messages", ()))
        branch = options.pop("_branch", None)
        chosen = Options.parse(options)
        session, user = as_id(session_id, "session_id"), optional_id(user_id, "user_id")
        if not chosen.enabled:
            return Recall()
        supplied = Supplied(messages, session)
        zone = as_zone(chosen.timezone) if chosen.timezone else None
        search = self._retriever.start(
            Request(query, chosen.long_term_messages, chosen.min_similarity, chosen.profile_tokens, zone)
        )
        with self._scope(session, user, claim=True) as scope:
            hidden = scope.lineage.abandoned(session, branch)
            records = scope.sessions.get(session, [])
            window = recent_window(records, chosen.short_term_messages, chosen.max_context_tokens, hidden, supplied)
            clock = Clock(zone, scope.latest_offset)
            if search:
                search.prepare(scope, hidden, window, supplied)
        pins = self._log.pins(session_id=session, user_id=user)
        # A session's pin overrides its user's pin of the same key.
        pins = list({pin.key: pin for pin in sorted(pins, key=lambda pin: pin.user_id is None)}.values())
        days = [
            clock.local(r.at, annotations_of(r).offset).date() for r in reversed(window.records) if r.role != "tool"
        ]
        retrieved, errors = Retrieved(), []
        if search:
            search.wait(for_turn=True)
            with self._scopes.again(scope):
                retrieved, errors = search.for_turn(), search.errors
        if failures(errors) and chosen.fail_on_recall_error:
            raise MemoryRecallError(" ".join(errors))
        retrieved.dropped[:0] = [Dropped(record.id, OVER_BUDGET, record.text[:200]) for record in window.overflow]
        dates = dates_of(clock.now(), days)
        recall = fit(pins, window.turns, retrieved, dates, chosen.max_context_tokens, chosen.profile_tokens)
        older = sum(message.id in window.older for message in recall.history)
        return replace(recall, errors=errors, _older=older, _question_ids=window.question_ids)

    def search(
        self,
        query: str,
        *,
        session_id: Id | None = None,
        user_id: Id | None = None,
        limit: int = 5,
        min_similarity: float = 0.5,
    ) -> list[Hit]:
        raise InvalidInputError(f"{type(self).__name__} cannot search. Open the same location with VectorMemory.")

    def history(self, session_id: Id, limit: int | None = None) -> list[BaseMessage]:
        """The session's messages in the order in which they were stored; with `limit`, only the latest."""
        session = as_id(session_id, "session_id")
        count = None if limit is None else as_count(limit, "limit")
        with self._scope(session, None) as scope:
            records = scope.sessions.get(session, [])
            latest = records[0 if count is None else max(0, len(records) - count) :]
        return [to_message(record) for record in latest]

    def count(self, session_id: Id) -> int:
        return sum(session.messages for session in self._log.sessions(session_id=as_id(session_id, "session_id")))

    def sessions(self, user_id: Id | None = None) -> list[Session]:
        """The sessions that have messages, most recently updated first."""
        found = self._log.sessions(user_id=optional_id(user_id, "user_id"))
        return sorted((s for s in found if s.messages), key=lambda s: (s.updated_at, s.last_seq), reverse=True)

    def forget(
        self,
        *,
        session_id: Id = UNSET,
        user_id: Id = UNSET,
        turn_id: str = UNSET,
        before: Time = UNSET,
        all_sessions: bool = False,
    ) -> int:
        """Erase what matches every given filter, and return the number of messages.

        A whole session or user takes its pins along. A filter that is None or empty raises; it never matches all.
        """
        target = erasure.Target.parse(session_id, user_id, turn_id, before, all_sessions)
        return self._erase(target.select(self._log), target.user_id if target.is_whole_user else None)

    def undo(self, session_id: Id) -> int:
        """Forget the session's last turn, and return the number of messages."""
        records = self._log.read(as_id(session_id, "session_id"))
        return self.forget(session_id=session_id, turn_id=records[-1].turn_id) if records else 0

    def copy_session(self, source: Id, target: Id) -> int:
        """Fork a session, with its pins and its owner, into a new one. Returns the number of messages."""
        originals, copies = transfer.copy(self._log, as_id(source, "source"), as_id(target, "target"))
        self._retriever.copied(originals, copies)
        return len(copies)

    def pin(self, key: str, text: str, *, session_id: Id | None = None, user_id: Id | None = None) -> None:
        """Give every turn of a session, or of all a user's sessions, a fact. The same key replaces.

        With both ids, the pin is the session's, and the session must be that user's or nobody's yet.
        """
        if not isinstance(text, str) or not text.strip() or len(text) > MAX_TEXT_CHARS:
            raise InvalidInputError(
                f"A pin's text must be a string of 1 to {MAX_TEXT_CHARS:,} characters. Use unpin to remove one."
            )
        key, (session, user) = as_id(key, "key"), self._ids(session_id, user_id)
        if session:
            self._log.append(session, user or self._owner(session), [])
        self._log.set_pin(key, storable(text), session_id=session, user_id=None if session else user)

    def unpin(self, key: str, *, session_id: Id | None = None, user_id: Id | None = None) -> bool:
        """Erase a pin that `pin` set with the same ids, and return whether there was one."""
        key, (session, user) = as_id(key, "key"), self._ids(session_id, user_id)
        scope = {"session_id": session, "user_id": None if session else user}
        existed = any(pin.key == key for pin in self._log.pins(**scope))
        self._log.set_pin(key, None, **scope)
        self._log.scrub()
        return existed

    def pins(self, *, session_id: Id | None = None, user_id: Id | None = None) -> dict[str, str]:
        """Pinned texts by key. With both ids, what a turn gets: the user's pins, overridden by the session's."""
        session, user = self._ids(session_id, user_id)
        pins = self._log.pins(session_id=session, user_id=user)
        return {pin.key: pin.text for pin in sorted(pins, key=lambda pin: (pin.user_id is None, pin.key))}

    def dump(self, path: str | os.PathLike[str], *, session_id: Id = UNSET, user_id: Id = UNSET) -> int:
        """Write lossless JSON Lines, of everything unless filtered. Returns the number of messages."""
        return transfer.dump(self._log, path, filter_id(session_id, "session_id"), filter_id(user_id, "user_id"))

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        session_id: Id | None = None,
        user_id: Id | None = None,
        progress: Progress | None = None,
    ) -> int:
        """Import a dump or another transcript into the given ids, and return the number of new messages.

        The whole file is checked before anything is stored. Loading twice stores once. `progress` is called with
        the messages done and their total; without it, a terminal shows a bar.
        """
        ids = optional_id(session_id, "session_id"), optional_id(user_id, "user_id")
        stored = transfer.load(self._log, path, *ids, self._append_in_bulk, self._max_messages, progress)
        self.flush()
        return stored

    def reindex(self, *, progress: Progress | None = None) -> int:
        """Rebuild all vectors with this embedder, and return the number of messages. Resumes if interrupted."""
        return self._retriever.reindex(self._log, progress)

    def flush(self) -> bool:
        """Wait for pending embeddings. False means that the embedder is failing; they are retried later."""
        return self._backend is None or self._retriever.flush(self._backend)

    def close(self) -> None:
        """Flush, and release the storage. Text is durable as soon as `add` returns, so skipping this loses none."""
        if self._backend is not None:
            backend, self._backend = self._backend, None
            self._scopes.evict()
            try:
                self._retriever.close()
            finally:
                backend.close()

    async def aadd(self, messages: Any, **arguments: Any) -> Turn:
        return await in_thread(self.add, messages, **arguments)

    async def arecall(self, query: str, **arguments: Any) -> Recall:
        return await in_thread(self.recall, query, **arguments)

    async def asearch(self, query: str, **arguments: Any) -> list[Hit]:
        return await in_thread(self.search, query, **arguments)

    async def ahistory(self, session_id: Id, limit: int | None = None) -> list[BaseMessage]:
        return await in_thread(self.history, session_id, limit)

    async def aforget(self, **filters: Any) -> int:
        return await in_thread(self.forget, **filters)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """A memory is a handle on its storage, so a copy of a graph shares it."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidInputError("A memory cannot be pickled. Open its location again in the other process.")

    def __repr__(self) -> str:
        named = type(self._backend).__module__.startswith("conversational.")
        where = "closed" if self._backend is None else self._backend if named else type(self._backend).__name__
        return f"<{type(self).__name__}: {where}>"

    def _repr_html_(self) -> str:
        sessions = [] if self._backend is None else self.sessions()
        total = sum(session.messages for session in sessions)
        heading = (
            f"{repr(self)[1:-1]} · {display.counted(len(sessions), 'session')} · {display.counted(total, 'message')}"
        )
        return display.View(heading, [display.sessions_table(sessions[:10])]).html()

    @property
    def _log(self) -> Backend:
        if self._backend is None:
            raise StorageError("This memory is closed. Open its location again.")
        return self._backend

    def _owner(self, session: str) -> str | None:
        return next((summary.user_id for summary in self._log.sessions(session_id=session)), None)

    def _ids(self, session_id: Id | None, user_id: Id | None) -> tuple[str | None, str | None]:
        """One scope, or a session together with a user who may use it."""
        session, user = optional_id(session_id, "session_id"), optional_id(user_id, "user_id")
        if session is None and user is None:
            raise InvalidInputError("Name a scope: pass session_id or user_id.")
        if session and user:
            Backend.check_owner(self._owner(session), user)
        return session, user

    @contextmanager
    def _scope(self, session: str | None, user: str | None, *, claim: bool = False) -> Iterator[Scope]:
        """The user's records, or else the session's, up to date and locked. `claim` enforces who owns the session."""
        log = self._log
        with self._scopes.use((None, user) if user else (session, None)) as scope:
            summaries = log.sessions(user_id=user) if user else log.sessions(session_id=session)
            if claim and session and not user:
                Backend.check_owner(summaries[0].user_id if summaries else None, None)
            elif claim and session and all(summary.session_id != session for summary in summaries):
                try:
                    log.append(session, user, [])
                except StorageError:  # Storage that cannot be written can still be read by those who may.
                    Backend.check_owner(self._owner(session), user)
                summaries = log.sessions(user_id=user)
            scope.refresh(log, summaries)
            yield scope

    def _append(self, session: str, user: str | None, records: Sequence[Record]) -> list[Record]:
        first_of_each_id = {record.id: record for record in reversed(records)}
        stored = self._log.append(
            session, user, [record for record in records if first_of_each_id.pop(record.id, None)]
        )
        self._retriever.stored(stored, user)
        if self._max_messages is not None and stored:
            try:
                self._trim(session, user, self._max_messages)
            except StorageError as error:
                logger.warning("The turn is stored, but older ones were not yet trimmed. %s", describe(error))
        return stored

    def _append_in_bulk(self, session: str, user: str | None, records: Sequence[Record]) -> list[Record]:
        self._retriever.keep_pace()
        return self._append(session, user, records)

    def _trim(self, session: str, user: str | None, limit: int) -> None:
        with self._scope(session, user) as scope:
            if oldest := erasure.oldest_turns(scope.sessions.get(session, []), limit):
                self._log.delete({session: [record.seq for record in oldest]})
                scope.remove(oldest)
        self._retriever.erased([record.seq for record in oldest])

    def _erase(self, doomed: dict[str, erasure.Doomed], pins_of_user: str | None) -> int:
        log = self._log
        count = log.delete({name: None if item.whole else item.seqs for name, item in doomed.items()}) if doomed else 0
        for pin in log.pins(user_id=pins_of_user) if pins_of_user else ():
            log.set_pin(pin.key, None, user_id=pins_of_user)
        self._scopes.evict([key for name, item in doomed.items() for key in ((name, None), (None, item.owner))])
        self._retriever.erased([seq for item in doomed.values() for seq in item.seqs])
        log.scrub()
        return count

    def _renamed_for_fork(self, records: list[Record], user: str | None, branch: Branch) -> list[Record]:
        """A replayed or edited message has the id of its original, which stays in the log on the abandoned branch."""
        session = records[0].session_id
        with self._scope(session, user, claim=True) as scope:
            hidden = scope.lineage.abandoned(session, branch)
            held = scope.sessions.get(session, []) if hidden else []
            taken = {old.id for old in held if old.seq in hidden and old.branch != str(branch)}
        return [new._replace(id=f"{new.id}{FORK_MARK}{branch.key}") if new.id in taken else new for new in records]


class SimpleMemory(Memory):
    """First in, first out: the recent window and pins, with no model. It recalls nothing by relevance."""
