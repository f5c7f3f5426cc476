"""`Memory`: the log, the recent window and pins."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self
from uuid import UUID

from langchain_core.messages import BaseMessage

from conversational import display
from conversational.backends import Backend, Location, open_backend
from conversational.backends.adapter import Adapter
from conversational.backends.mirror import Mirror
from conversational.backends.store import Places, Store
from conversational.clock import at_offset
from conversational.concurrency import in_thread, off_loop
from conversational.errors import InvalidInputError, StorageError, with_frames
from conversational.inputs import UNSET, as_count, as_id, as_timestamp, filter_id, offset_of, optional_id
from conversational.memory import browsing, pinning, storing, transfer
from conversational.memory.erasure import Eraser, Filter, Selection
from conversational.memory.expiry import Expiry
from conversational.memory.keys import ScopeKey
from conversational.memory.ledger import Ledger
from conversational.memory.notes.notebook import listed
from conversational.memory.policy import Policy
from conversational.memory.progress import Progress
from conversational.memory.recalling import Recaller
from conversational.memory.receipts import RECALL, STORE, RecallRequest, StoreRequest
from conversational.memory.windows import Attachments
from conversational.memory.worker import CLOSE_SECONDS
from conversational.messages import Annotations, as_messages, readable, to_message, to_record, with_text
from conversational.metadata import as_metadata
from conversational.options import Options
from conversational.recall.prompt import OPENING
from conversational.records import ACTION, Hit, Note, Notes, Recall, Record, Session, Turn
from conversational.textfiles import File
from conversational.transcripts.dump_format import write_dump

if TYPE_CHECKING:
    from langchain_core.retrievers import BaseRetriever

    from conversational.memory.engine import Engine
    from conversational.memory.notes.taker import NoteTaker

logger = logging.getLogger("conversational")

Id = str | int | UUID
Time = datetime | date | str | float

# How many imported records may wait to be derived.
_BULK_LEAD = 1000
# How far back the last reply is looked for, past a turn's own actions.
_BEFORE_A_TURN = 32


class Memory:
    """What `VectorMemory` and `SimpleMemory` share. Safe to use from many threads, and across `fork()`.

    A wrapped agent reads only through `recall` and writes only through `add`. Override those two to use a service.
    """

    _backend: Store | None = None
    # A `VectorMemory` has an engine from the start. Any other gets one, and loads NumPy, only for a profile.
    _engine: Engine | None = None
    _finds_hits = False
    _note_taker: NoteTaker | None = None
    _policy = Policy()
    _expiry: Expiry | None = None

    def __init__(
        self,
        location: Location = None,
        *,
        max_messages: int | None = None,
        cache_mb: int = 256,
        max_age: timedelta | float | None = None,
        redact: bool | Callable[[str], str] = False,
    ) -> None:
        self._policy = Policy.parse(max_messages, max_age, redact)
        self._cache_bytes = as_count(cache_mb, "cache_mb") << 20
        backend = off_loop(partial(open_backend, location))
        self._mirror, self._attachments = Mirror(backend, self._cache_bytes), Attachments()
        self._backend = backend if isinstance(backend, Store) else Adapter(backend, self._mirror)
        # The scopes in which this memory has set a pin that lapses.
        self._lapsing: set[tuple[str | None, str | None]] = set()
        if self._policy.max_age:
            self._expiry = Expiry(self._backend, self._policy, self._let_go)

    def add(
        self,
        messages: Any,
        *,
        session_id: Id,
        user_id: Id | None = None,
        at: Time | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Turn:
        """Store one turn, atomically and durably. A message whose id the session already has is not stored again."""
        session, user = as_id(session_id, "session_id"), optional_id(user_id, "user_id")
        when = round(time.time(), 6) if at is None else as_timestamp(at, "at")
        request = STORE.request()
        turn = request or StoreRequest()
        annotations = Annotations(
            turn.offset if at is None else offset_of(at), as_metadata(turn.metadata if metadata is None else metadata)
        )
        annotations = annotations._replace(is_private=turn.is_private)
        turn_id, branch = turn.turn_id, str(turn.branch or "")
        records = [to_record(message, session, turn_id, when, branch, annotations) for message in as_messages(messages)]
        if not records:
            raise InvalidInputError("messages is empty. Pass at least one message.")
        if not request and any(record.text.startswith(OPENING) for record in records):
            logger.warning("add was given a memory block, which it stores as the user's words. Pass only new messages.")
        if redactor := self._policy.redactor:
            records = redactor.records(records, self._log.ends(session, _BEFORE_A_TURN, latest=True), turn.seen)
        self._expire([session])
        if request:
            stored = storing.append_turn(self._log, user, records, request)
        else:
            stored = storing.append(self._log, user, records)
        if turn.supersedes and (superseded := self._log.find(session, turn.supersedes)):
            self._eraser.discard(user, superseded)
        self._after_storing(stored, user)
        if not stored:
            earlier = self._log.find(session, [records[-1].id])
            turn_id, when = next(((record.turn_id, record.at) for record in earlier), (turn_id, when))
        return Turn(turn_id, session, user, at_offset(when, annotations.offset), list(map(to_message, stored)))

    def recall(self, query: str, *, session_id: Id, user_id: Id | None = None, **options: Any) -> Recall:
        """What a turn that asks `query` would get. Takes `with_memory`'s options.

        `messages=` names messages that the agent will have anyway; they are not recalled again. `explain=` takes a
        message's id, or some of its words, and makes `.dropped` say why that one message is or is not recalled.
        """
        messages, explain = as_messages(options.pop("messages", ())), options.pop("explain", None)
        chosen = Options.parse(options)
        session, user = as_id(session_id, "session_id"), optional_id(user_id, "user_id")
        chosen.check_user(user)
        if not chosen.enabled:
            return Recall()
        if not self._finds_hits:
            chosen = replace(chosen, long_term_messages=0)
        engine = self._started_engine() if self._finds_hits or chosen.profile_tokens or chosen.remember_tools else None
        turn = RECALL.request() or RecallRequest()
        recaller = Recaller(self._log, self._policy, engine, self._attachments, session, user, chosen, turn)
        return recaller.recall(query, messages, optional_id(explain, "explain"))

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
        raise InvalidInputError(f"{type(self).__name__} cannot search. Open the same location with VectorMemory.")

    def as_retriever(self, *, session_id: Id | None = None, user_id: Id | None = None, **options: Any) -> BaseRetriever:
        """A LangChain retriever over `search`, which takes the options."""
        from conversational.memory.as_retriever import MemoryRetriever

        def search(query: str) -> list[Hit]:
            return self.search(query, session_id=session_id, user_id=user_id, **options)

        search("")  # Refuses bad arguments now, and not in the middle of a chain.
        return MemoryRetriever(search=search)

    def browse(
        self,
        *,
        session_id: Id | None = None,
        user_id: Id | None = None,
        after: Time | None = None,
        before: Time | None = None,
        where: Mapping[str, Any] | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> list[Hit]:
        """A session's messages, or all of a user's, newest first. `after` is included, and `before` is not."""
        session, user = self._ids(session_id, user_id)
        bounds = browsing.Bounds.parse(after, before, where).since(self._policy.oldest())
        page = browsing.page(limit, offset)
        if session and user and self._log.owner_of(session) != user:
            return []
        return browsing.browse(self._log, ScopeKey(session, None if session else user), bounds, page)

    def notes(self, *, session_id: Id | None = None, user_id: Id | None = None, replaced: bool = False) -> list[Note]:
        """The current notes of a user, or those made from one session, oldest first. `replaced` adds outdated facts."""
        session, user = self._ids(session_id, user_id)
        self._expire_if_possible(None)
        key = ScopeKey.widest(session, self._log.owner_of(session) if session else user)
        notes = listed(self._log, key, self._policy.oldest(), replaced=replaced)
        return Notes(
            note for note in notes if not session or any(source.session_id == session for source in note.sources)
        )

    def history(self, session_id: Id, limit: int | None = None) -> list[BaseMessage]:
        """The session's messages, without its kept actions, in the order of storing; with `limit`, only the latest."""
        count = None if limit is None else as_count(limit, "limit")
        return browsing.history(self._log, self._policy, as_id(session_id, "session_id"), count)

    def count(self, session_id: Id) -> int:
        self._expire_if_possible(session := as_id(session_id, "session_id"))
        return sum(summary.messages for summary in self._log.sessions(session_id=session))

    def sessions(self, user_id: Id | None = None) -> list[Session]:
        """The sessions that have messages, most recently updated first."""
        self._expire_if_possible(None)
        found, oldest = self._log.sessions(user_id=optional_id(user_id, "user_id")), self._policy.oldest()
        return sorted(
            (s for s in found if s.messages and s.updated_at.timestamp() >= oldest),
            key=lambda s: (s.updated_at, s.last_seq),
            reverse=True,
        )

    def forget(
        self,
        *,
        session_id: Id = UNSET,
        user_id: Id = UNSET,
        turn_id: str = UNSET,
        before: Time = UNSET,
        all_sessions: bool = False,
        message_id: Id = UNSET,
        where: Mapping[str, Any] = UNSET,
        note_id: str = UNSET,
    ) -> int:
        """Erase what matches every given filter, and return the number of messages.

        A whole session or user takes its pins along. A filter that is None or empty raises; it never matches all.
        With `note_id`, it erases that note and no message, and returns the number of notes.
        """
        if note_id is not UNSET:
            session, user = filter_id(session_id, "session_id"), filter_id(user_id, "user_id")
            if not (session or user) or any(given is not UNSET for given in (turn_id, before, message_id, where)):
                raise InvalidInputError("note_id goes with session_id or user_id, and with no other filter.")
            return self._eraser.forget_note(as_id(note_id, "note_id"), session, user)
        return self._eraser.forget(Filter.parse(session_id, user_id, turn_id, before, all_sessions, message_id, where))

    def undo(self, session_id: Id) -> int:
        """Forget the session's last turn, and return the number of messages."""
        return self._eraser.undo(as_id(session_id, "session_id"))

    def edit(self, message_id: Id, text: str, *, session_id: Id, user_id: Id | None = None) -> None:
        """Replace a message's text. It keeps its place and its time, and the old text is erased as by `forget`."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidInputError(
                "text must be a string that is not empty. Use forget(message_id=...) to remove one."
            )
        session, user = as_id(session_id, "session_id"), optional_id(user_id, "user_id")
        self._expire([session])
        text = self._policy.redacted(text)
        edited = self._eraser.replace(session, user, as_id(message_id, "message_id"), partial(with_text, text=text))
        self._derive([edited], user or self._log.owner_of(session))

    def copy_session(self, source: Id, target: Id) -> int:
        """Fork a session, with its pins and its owner, into a new one. Returns the number of messages."""
        self._expire([as_id(source, "source"), as_id(target, "target")])
        originals, copies = transfer.copy(self._log, as_id(source, "source"), as_id(target, "target"))
        if self._engine:
            self._engine.copied(originals, copies)
        return len(copies)

    def pin(
        self, key: str, text: str, *, session_id: Id | None = None, user_id: Id | None = None, until: Time | None = None
    ) -> None:
        """Give every turn of a session, or of all a user's sessions, a fact, `until` a time. The same key replaces.

        With both ids, the pin is the session's, and the session must be that user's or nobody's yet.
        """
        key, text, (session, user) = as_id(key, "key"), pinning.as_text(text), self._ids(session_id, user_id)
        lapses_at = pinning.as_lapse(until)
        self._expire(filter(None, [session]))
        pinning.pin(self._log, key, self._policy.redacted_value(key, text), session, user, lapses_at)
        if until is not None:
            self._lapsing.add((session, user))

    def unpin(self, key: str, *, session_id: Id | None = None, user_id: Id | None = None) -> bool:
        """Erase a pin that `pin` set with the same ids, and return whether there was one."""
        return pinning.unpin(self._log, as_id(key, "key"), *self._ids(session_id, user_id))

    def pins(self, *, session_id: Id | None = None, user_id: Id | None = None) -> dict[str, str]:
        """Pinned texts by key. With both ids, what a turn gets: the user's pins, overridden by the session's."""
        pins = pinning.pins_for(self._log, *self._ids(session_id, user_id), self._policy.oldest())
        return {pin.key: pin.text for pin in pins}

    def dump(self, path: File, *, session_id: Id = UNSET, user_id: Id = UNSET) -> int:
        """Write lossless JSON Lines to a path or an open file, of everything unless filtered. Counts the messages."""
        session, user = filter_id(session_id, "session_id"), filter_id(user_id, "user_id")
        self._expire_if_possible(session)
        return write_dump(path, transfer.entries_of(self._log, self._policy, session, user))

    def load(
        self, path: File, *, session_id: Id | None = None, user_id: Id | None = None, progress: Progress | None = None
    ) -> int:
        """Import a dump or another transcript into the given ids, and return the number of new messages.

        It may be a path, an open file, a folder or a zip. All of it is checked before anything is stored, and loading
        twice stores once. `progress` gets the messages done and their total; without it, a terminal shows a bar.
        """
        return self._load([path], session_id, user_id, progress)

    def reindex(self, *, progress: Progress | None = None) -> int:
        """Rebuild all vectors with this embedder, and return the number of messages. Resumes if interrupted."""
        return self._engine.reindex(progress) if self._engine else 0

    def flush(self) -> bool:
        """Erase what has expired, and wait for embeddings and notes. False means that some of it is failing."""
        if self._backend is None:
            return True
        try:
            for scope in list(self._lapsing):
                pinning.erase_lapsed(self._backend, *scope)
            if self._expiry:
                self._expiry.erase()
            if self._expiry or self._lapsing:
                self._backend.scrub()
        except StorageError as error:
            logger.warning("What has expired is hidden, but could not be erased yet. %s", with_frames(error))
            return False
        has_vectors = not self._engine or self._engine.deriver.flush()
        return (not self._note_taker or self._note_taker.flush()) and has_vectors

    def close(self) -> None:
        """Flush, and release the storage. Text is durable as soon as `add` returns, so skipping this loses none."""
        if self._backend is not None:
            backend, self._backend = self._backend, None
            try:
                if self._expiry:
                    self._expiry.worker.stop(CLOSE_SECONDS)
                if self._note_taker:
                    self._note_taker.close()
                if self._engine:
                    self._engine.close()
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
        return f"<{type(self).__name__}: {'closed' if self._backend is None else self._backend}>"

    def _repr_html_(self) -> str:
        sessions = [] if self._backend is None else self.sessions()
        total = sum(session.messages for session in sessions)
        heading = (
            f"{repr(self)[1:-1]} · {display.counted(len(sessions), 'session')} · {display.counted(total, 'message')}"
        )
        return display.View(heading, [display.sessions_table(sessions[:10])]).html()

    @property
    def _log(self) -> Store:
        if self._backend is None:
            raise StorageError("This memory is closed. Open its location again.")
        return self._backend

    @property
    def _eraser(self) -> Eraser:
        return Eraser(self._log, self._let_go)

    @property
    def _ledger(self) -> Ledger | None:
        """None for a hosted memory, which has no log."""
        return None if self._backend is None else Ledger(self._backend)

    def _check(self) -> None:
        """Raise if recall is bound to fail."""
        if self._engine:
            self._engine.check()

    def _wait_for_vectors(self) -> None:
        if self._engine:
            self._engine.deriver.flush()

    def _forget_queries(self) -> None:
        """So that the next one is embedded, as a new question is."""
        if self._engine and self._engine.embedding:
            self._engine.embedding.forget_queries()

    def _expire(self, session_ids: Iterable[str]) -> None:
        for session_id in session_ids if self._expiry else ():
            assert self._expiry is not None
            self._expiry.erase(session_id)

    def _expire_if_possible(self, session_id: str | None) -> None:
        """For a read, of one session or of all, which must also work on storage that cannot be written."""
        if self._expiry:
            with suppress(StorageError):
                self._expiry.erase(session_id)

    def _started_engine(self) -> Engine:
        if self._engine is None:
            from conversational.memory.engine import Engine

            self._engine = Engine(self._log, self._cache_bytes)
        return self._engine

    def _records(self, session_id: str) -> list[Record]:
        summary = self._log.summary(session_id)
        return list(map(readable, self._mirror.records(summary))) if summary else []

    def _ids(self, session_id: Id | None, user_id: Id | None) -> tuple[str | None, str | None]:
        """One scope, or a session together with a user who may use it."""
        session, user = optional_id(session_id, "session_id"), optional_id(user_id, "user_id")
        if session is None and user is None:
            raise InvalidInputError("Name a scope: pass session_id or user_id.")
        if session and user:
            Backend.check_owner(self._log.owner_of(session), user)
        return session, user

    def _load(
        self, files: Sequence[File], session_id: Id | None, user_id: Id | None, progress: Progress | None = None
    ) -> int:
        def append(user: str | None, records: Sequence[Record]) -> list[Record]:
            if self._engine:
                self._engine.deriver.keep_pace(_BULK_LEAD)
            stored = storing.append(self._log, user, records)
            self._after_storing(stored, user, imported=True)
            return stored

        ids = optional_id(session_id, "session_id"), optional_id(user_id, "user_id")
        count, noted = transfer.load(self._log, files, *ids, append, self._policy, progress)
        if self._engine:
            self._engine.embed_notes_later(noted)
            self._engine.deriver.flush()
        return count

    def _after_storing(self, stored: Sequence[Record], user: str | None, *, imported: bool = False) -> None:
        self._derive(stored, user)
        if self._note_taker and stored and not imported:
            self._note_taker.stored(stored, user)
        if self._expiry and stored:
            self._expiry.stored(stored)
        if self._policy.max_messages is not None and stored:
            try:
                self._eraser.trim(stored[0].session_id, user, self._policy)
            except StorageError as error:
                logger.warning("The turn is stored, but older ones were not yet trimmed. %s", with_frames(error))

    def _derive(self, records: Sequence[Record], user: str | None) -> None:
        if self._engine and records:
            is_mid_turn = all(record.role == ACTION for record in records)  # Embedding would compete with the agent.
            self._engine.deriver.put(map(readable, records), user or records[0].session_id, begin=not is_mid_turn)

    def _let_go(self, selected: Sequence[Selection], unnoted: Places) -> None:
        keys = {ScopeKey.widest(item.session_id, owner) for item in selected for owner in (item.owner, None)}
        for item in selected:
            self._mirror.discard(item.session_id, [record.seq for record in item.records])
        if self._engine:
            self._engine.erased(keys, [record for item in selected for record in item.records])
        if self._note_taker and unnoted:
            self._note_taker.erased(selected[0].owner, unnoted)


class SimpleMemory(Memory):
    """First in, first out: the recent window and pins, with no model. It recalls nothing by relevance."""
