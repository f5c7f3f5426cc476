"""Move whole sessions: to a file, from a file, or to another id."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, groupby
from uuid import uuid4

from conversational.backends.base import Backend
from conversational.backends.store import Store
from conversational.errors import InvalidInputError, SessionIdRequiredError, SessionOwnerError
from conversational.memory import pinning
from conversational.memory.erasure import oldest_turns
from conversational.memory.notes.transfer import export_notes, import_notes
from conversational.memory.policy import Policy
from conversational.memory.progress import Progress, reporting
from conversational.messages import annotations_of, readable
from conversational.records import UNREADABLE, Pin, Record
from conversational.textfiles import File
from conversational.transcripts.dump_format import Entry, NotesEntry, Owner
from conversational.transcripts.formats import read_transcripts
from conversational.transcripts.sources import sources_of

logger = logging.getLogger("conversational")

# An id as long as a UUID is not a mere number in its conversation.
_UNIQUE_ID_CHARS = 32
_BATCH = 500
_BATCH_CHARS = 8_000_000


def copy(log: Store, source: str, target: str) -> tuple[list[Record], list[Record]]:
    """Return the originals and their copies."""
    found = log.sessions(session_id=source)
    owner = found[0].user_id if found else None
    with log.transaction(owner, target):
        if not log.sessions(session_id=source, user_id=owner):
            raise InvalidInputError("There is no such source session. sessions() lists those that exist.")
        if source == target or any(session.messages for session in log.sessions(session_id=target)):
            raise InvalidInputError("The target session already has messages. Choose a new id, or forget it first.")
        originals = log.read(source)
        turn_ids = {record.turn_id: uuid4().hex for record in originals}
        records = [record._replace(session_id=target, turn_id=turn_ids[record.turn_id]) for record in originals]
        copies = log.append(target, owner, records)
        for pin in log.pins(session_id=source):
            log.set_pin(pin.key, pin.text, session_id=target)
    return originals, copies


def entries_of(log: Store, policy: Policy, session_id: str | None, user_id: str | None) -> Iterator[Entry]:
    sessions = sorted(log.sessions(session_id=session_id, user_id=user_id), key=lambda s: s.session_id)
    sessions = [s for s in sessions if not s.messages or s.updated_at.timestamp() >= policy.oldest()]
    for session in sessions:
        yield Owner(session.session_id, session.user_id)
        for record in policy.unexpired(log.read(session.session_id)):
            if readable(record).role == UNREADABLE:
                logger.warning("Stored message number %d cannot be read, and is left out of the dump.", record.seq)
            else:
                yield record
        yield from sorted(pinning.in_force(log.pins(session_id=session.session_id)), key=lambda pin: pin.key)
    if session_id is None:
        pins = [pin for pin in pinning.in_force(log.pins(user_id=user_id)) if pin.user_id]
        yield from sorted(pins, key=lambda pin: (pin.user_id, pin.key))
    yield from export_notes(log, policy, sessions)


def load(
    log: Store,
    files: Sequence[File],
    session_id: str | None,
    user_id: str | None,
    append: Callable[[str | None, Sequence[Record]], list[Record]],
    policy: Policy,
    progress: Progress | None,
) -> tuple[int, set[str]]:
    """Read the files twice: to check all of them, and to store them. Returns the count, and the sessions with notes."""
    with ExitStack() as closing, reporting("Importing", progress) as report:
        texts = [sources_of(file, closing) for file in files]
        sources, in_file, notes = _survey(read_transcripts(texts, warn=True))
        owners = _destinations(log, sources, session_id, user_id)
        total = sum(map(len, in_file.values()))
        entries: Iterable[Entry] = read_transcripts(texts, warn=False)
        if session_id and len(sources) > 1:
            entries, notes = _merged(entries), []
        done = stored = 0
        ids = _Ids(log)
        batches = _as_kept(_batches(entries, session_id), policy)
        batches = (batch if isinstance(batch, Pin) else ids.distinct(batch) for batch in batches)
        for batch in batches if policy.max_messages is None else _within(policy.max_messages, batches, log):
            if isinstance(batch, Pin):
                owner = owners[batch.session_id] if batch.session_id else user_id or batch.user_id
                until = batch.until.timestamp() if batch.until else None
                pinning.pin(log, batch.key, batch.text, batch.session_id, owner, until)
            else:
                stored += len(append(owners[batch[0].session_id], batch))
                done += len(batch)
                report(done, total)
        if done < total:
            report(total, total)
        if session_id:
            notes = [_moved(entry, session_id) for entry in notes]
            in_file = {session_id: list(chain.from_iterable(in_file.values()))}
        unchanged = [entry for entry in notes if ids.differing.isdisjoint(entry.depends_on)]
        import_notes(log, policy, unchanged, owners, in_file)
    return stored, {entry.session_id for entry in notes if log.keeps_notes}


def _as_kept(batches: Iterable[list[Record] | Pin], policy: Policy) -> Iterator[list[Record] | Pin]:
    """Redacted, and without what has expired. A session's pins follow its messages, and expire with the last."""
    has_any: dict[str | None, bool] = {}
    for batch in batches:
        if isinstance(batch, Pin):
            if has_any.get(batch.session_id, True):
                yield replace(batch, text=policy.redacted_value(batch.key, batch.text))
            continue
        records = policy.unexpired(batch)
        has_any[batch[0].session_id] = has_any.get(batch[0].session_id) or bool(records)
        if records:
            yield policy.redactor.records(records) if policy.redactor else records


def _moved(entry: NotesEntry, session_id: str) -> NotesEntry:
    depends_on = {session_id if name == entry.session_id else name: ranges for name, ranges in entry.depends_on.items()}
    return entry._replace(session_id=session_id, fields=entry.fields | {"depends_on": depends_on})


class _Ids:
    """Many programs number each conversation's messages from 1. This tells those from one that is loaded again."""

    def __init__(self, log: Store) -> None:
        self._log = log
        # For each session and id: the turn, a hash of the text, and whether it has been edited.
        self._known: dict[str, dict[str, tuple[str, int, bool]]] = {}
        # The sessions in which an id stands for another text than in the file.
        self.differing: set[str] = set()

    def distinct(self, batch: Sequence[Record]) -> list[Record]:
        name = batch[0].session_id
        if name not in self._known:
            self._known[name] = {record.id: _traits(readable(record)) for record in self._log.read(name)}
        known, records = self._known[name], []
        for _, group in groupby(batch, lambda record: record.turn_id):
            turn = list(group)
            clashes = any(self._clashes(record) for record in turn)
            for record in turn:
                if record.id in known and (
                    self._clashes(record) or (clashes and known[record.id][0] != record.turn_id)
                ):
                    record = record._replace(id=f"{record.id}@{_digest(record.turn_id + record.text)[:8]}")
                known.setdefault(record.id, _traits(record))
                records.append(record)
        return records

    def _clashes(self, record: Record) -> bool:
        _, text, edited = self._known[record.session_id].get(record.id) or _traits(record)
        if text == hash(record.text):
            return False
        self.differing.add(record.session_id)
        return not edited and len(record.id) < _UNIQUE_ID_CHARS


def _traits(record: Record) -> tuple[str, int, bool]:
    return record.turn_id, hash(record.text), annotations_of(record).edited


def _within(limit: int, batches: Iterable[list[Record] | Pin], log: Store) -> Iterator[list[Record] | Pin]:
    """Only what would outlast the trimming. A trimmed message looks new, and would push out newer ones."""
    tail: list[Record] = []
    for batch in chain(batches, [None]):
        if tail and not (isinstance(batch, list) and batch[0].session_id == tail[0].session_id):
            if kept := _without_past(tail, log.read(tail[0].session_id), limit):
                yield kept
            tail = []
        if isinstance(batch, list):
            tail += batch
            del tail[: len(oldest_turns(tail, limit))]
        elif batch:
            yield batch


def _without_past(records: list[Record], held: Sequence[Record], limit: int) -> list[Record]:
    """What follows the last record that the session has. If that is older than the session, only as much as fits."""
    ids = {record.id for record in held}
    if not held or len(ids.union(record.id for record in records)) <= limit:
        return records
    records = records[max((n + 1 for n, record in enumerate(records) if record.id in ids), default=0) :]
    if records and records[-1].at < held[-1].at:
        room = max(0, limit - len(held))
        records = records[len(oldest_turns(records, room)) :]
        return records if len(records) <= room else []
    return records


def _survey(entries: Iterable[Entry]) -> tuple[dict[str, str | None], dict[str, list[str]], list[NotesEntry]]:
    """The files' sessions with their owners, each one's message ids, and their notes."""
    notes = []
    sources: dict[str, str | None] = {}
    ids: dict[str, list[str]] = {}
    for entry in entries:
        if isinstance(entry, Owner):
            if entry.user_id and sources.get(entry.session_id) not in (None, entry.user_id):
                raise SessionOwnerError(
                    "The file gives one session to several users. Correct it; nothing was imported."
                )
            sources[entry.session_id] = entry.user_id or sources.get(entry.session_id)
        elif entry.session_id is not None:
            sources.setdefault(entry.session_id, None)
        if isinstance(entry, Record):
            ids.setdefault(entry.session_id, []).append(entry.id)
        elif isinstance(entry, NotesEntry):
            notes.append(entry)
    return sources, ids, notes


def _destinations(
    log: Store, sources: dict[str, str | None], session_id: str | None, user_id: str | None
) -> dict[str, str | None]:
    if len(set(sources.values()) - {None}) > 1 and (session_id or user_id):
        raise SessionOwnerError("The file holds several users' sessions. Load it without ids, or export one user.")
    owners: dict[str, str | None] = {}
    for source, owner in sources.items():
        if not (session_id or source):
            raise SessionIdRequiredError("This file names no session. Pass session_id (--session on the command line).")
        if owners.setdefault(session_id or source, user_id or owner) != (user_id or owner):
            raise SessionOwnerError("Only some of the file's sessions have an owner. To merge them, pass user_id too.")
    for name, owner in owners.items():
        for session in log.sessions(session_id=name):
            Backend.check_owner(session.user_id, owner)
    return owners


def _merged(entries: Iterable[Entry]) -> list[Entry]:
    """Several sessions as one, in time order. An id that two of them use for different messages is made distinct."""
    sessions: dict[str, list[Record]] = {}
    pins: list[Entry] = []
    texts: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry, Record):
            clash = texts.setdefault(entry.id, entry.text) != entry.text
            sessions.setdefault(entry.session_id, []).append(
                entry._replace(id=f"{entry.id}@{_digest(entry.session_id)[:8]}") if clash else entry
            )
        elif isinstance(entry, Pin):
            pins.append(entry)
    return [*(record for records in sorted(sessions.values(), key=lambda r: r[0].at) for record in records), *pins]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _batches(entries: Iterable[Entry], session_id: str | None) -> Iterator[list[Record] | Pin]:
    """Pins, and runs of one session's whole turns."""
    batch: list[Record] = []
    chars = 0
    for entry in entries:
        if isinstance(entry, Pin):
            yield from filter(None, [batch])
            batch, chars = [], 0
            yield replace(entry, session_id=session_id) if session_id and entry.session_id else entry
        elif isinstance(entry, Record):
            record = entry
            if session_id and session_id != entry.session_id:
                # A turn id of its own, or forgetting this turn would erase another session's copy too.
                record = entry._replace(session_id=session_id, turn_id=_digest(f"{session_id}:{entry.turn_id}"))
            full = len(batch) >= _BATCH or chars > _BATCH_CHARS
            if batch and (record.session_id != batch[-1].session_id or (full and record.turn_id != batch[-1].turn_id)):
                yield batch
                batch, chars = [], 0
            batch.append(record)
            chars += len(record.text) + len(record.extra)
    if batch:
        yield batch
