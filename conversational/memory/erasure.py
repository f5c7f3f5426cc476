"""The one path by which anything leaves a memory. A filter never widens by accident."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

from conversational.backends.base import Backend
from conversational.backends.store import Places, Store, places_of
from conversational.errors import InvalidInputError
from conversational.inputs import UNSET, as_timestamp, filter_id
from conversational.memory.ledger import Erasure, Ledger, digest, id_in_thread
from conversational.memory.notes.erasure import erase_note, erase_notes
from conversational.memory.policy import Policy
from conversational.memory.receipts import ERASE, ErasureReceipt
from conversational.messages import annotations_of
from conversational.metadata import Where, as_where, matches
from conversational.records import Record

EXPIRY_BATCH = 500

_SPARE_RECORDS = 16


class Cause(Enum):
    """Why something goes: a caller asked, it passed `max_age`, or it makes room, and so threads go on showing it."""

    ASKED, AGE, ROOM = range(3)


class Selection(NamedTuple):
    """What goes of one session. If it goes `whole`, its pins and its owner do too."""

    session_id: str
    owner: str | None
    records: Sequence[Record]
    whole: bool = False
    # Whether its pins go if no message is left.
    with_pins: bool = False


LetGo = Callable[[Sequence[Selection], Places], None]


@dataclass(frozen=True)
class Filter:
    """The arguments of `forget`. A record goes if it matches all that are set."""

    session_id: str | None
    user_id: str | None
    turn_id: str | None
    message_id: str | None
    before: float | None
    where: Where | None

    @classmethod
    def parse(
        cls,
        session_id: object = UNSET,
        user_id: object = UNSET,
        turn_id: object = UNSET,
        before: object = UNSET,
        all_sessions: object = False,
        message_id: object = UNSET,
        where: object = UNSET,
    ) -> Filter:
        parsed = cls(
            filter_id(session_id, "session_id"),
            filter_id(user_id, "user_id"),
            filter_id(turn_id, "turn_id"),
            filter_id(message_id, "message_id"),
            None if before is UNSET else as_timestamp(before, "before"),
            None if where is UNSET else as_where(where),
        )
        if where is not UNSET and not parsed.where:
            raise InvalidInputError("where is empty or None. Name a key and its value, or leave it out.")
        if parsed.session_id or parsed.user_id:
            return parsed
        if parsed.message_id or parsed.where:
            raise InvalidInputError("message_id and where each need a scope. Pass session_id or user_id too.")
        if not parsed.turn_id and parsed.before is None:
            raise InvalidInputError("Say what to forget: pass session_id, user_id, turn_id or before.")
        if not parsed.turn_id and all_sessions is not True:
            raise InvalidInputError("`before` alone erases from every session. Confirm that with all_sessions=True.")
        return parsed

    @property
    def takes_whole_sessions(self) -> bool:
        return (self.turn_id, self.message_id, self.before, self.where) == (None, None, None, None)

    def select(self, log: Store, session_id: str | None = None) -> list[Selection]:
        selected = []
        for session in log.sessions(session_id=session_id or self.session_id, user_id=self.user_id):
            read = log.find(session.session_id, [self.message_id]) if self.message_id else log.read(session.session_id)
            records = [record for record in read if self._covers(record)]
            if records or self.takes_whole_sessions:
                is_whole, is_by_time = self.takes_whole_sessions, self.before is not None
                selected.append(Selection(session.session_id, session.user_id, records, is_whole, is_by_time))
        return selected

    def _covers(self, record: Record) -> bool:
        return (
            self.turn_id in (None, record.turn_id)
            and self.message_id in (None, record.id)
            and (self.before is None or record.at < self.before)
            and (not self.where or matches(annotations_of(record).metadata or {}, self.where))
        )


class Eraser:
    """Each erasure selects and deletes in one transaction, with the notes made from what goes, and enters the ids in
    the ledger for threads to follow. Then `let_go` takes the same out of this process's caches, its queue and its
    index, and is told what has lost its notes. Lastly it leaves the storage's journal.
    """

    def __init__(self, log: Store, let_go: LetGo) -> None:
        self._log, self._let_go = log, let_go

    def forget(self, chosen: Filter) -> int:
        log = self._log
        if chosen.session_id:
            count = self._erase(log.owner_of(chosen.session_id), chosen.session_id, partial(chosen.select, log))
        elif chosen.user_id:
            count = self._erase(chosen.user_id, None, partial(chosen.select, log), pins=chosen.takes_whole_sessions)
        else:  # One session at a time, so that other users are not held up.
            found = [(selection.owner, selection.session_id) for selection in chosen.select(log)]
            count = sum(self._erase(owner, name, partial(chosen.select, log, name)) for owner, name in found)
        log.scrub()
        return count

    def forget_note(self, note_id: str, session_id: str | None, user_id: str | None) -> int:
        log = self._log
        owner = log.owner_of(session_id) if session_id else user_id
        if user_id not in (None, owner):
            return 0
        with log.transaction(owner, session_id):
            count = erase_note(log, log.sessions(session_id=None if owner else session_id, user_id=owner), note_id)
        self._let_go([Selection(session_id or "", owner, [])], {})
        log.scrub()
        return count

    def undo(self, session_id: str) -> int:
        owner = self._log.owner_of(session_id)

        def last_turn() -> list[Selection]:
            records = self._log.read(session_id)
            turn = [record for record in records if record.turn_id == records[-1].turn_id]
            return [Selection(session_id, owner, turn)] if turn else []

        # On a backend with no transactions, another process may take the same turn first.
        while not (count := self._erase(owner, session_id, last_turn)) and last_turn():
            pass
        self._log.scrub()
        return count

    def trim(self, session_id: str, user_id: str | None, policy: Policy) -> None:
        """With `max_age` too, what goes counts as expired. Later, nothing would be left to tell a thread its age."""
        summary, limit = self._log.summary(session_id), policy.max_messages
        if not summary or limit is None or summary.messages <= limit:
            return
        # Past the excess, enough is read to find where its last turn ends.
        spare = min(limit, _SPARE_RECORDS)
        while True:
            first = self._log.ends(session_id, summary.messages - limit + spare, latest=False)
            oldest = oldest_turns(first, len(first) - (summary.messages - limit))
            if len(oldest) >= summary.messages - limit or spare >= limit:
                break
            spare = min(limit, 8 * spare)
        if oldest:
            self.discard(user_id, oldest, Cause.AGE if policy.max_age else Cause.ROOM)

    def discard(self, user_id: str | None, records: Sequence[Record], cause: Cause = Cause.ROOM) -> None:
        """Erase some of one session's records that nobody asked to be forgotten."""
        session_id = records[0].session_id
        self._erase(user_id, session_id, lambda: [Selection(session_id, user_id, records)], cause=cause)

    def expire(self, before: float, session_id: str | None = None) -> int:
        """Erase a batch of what is older, and return how much was found. A session goes with its last message."""
        log = self._log

        def select(name: str, seqs: Collection[int]) -> list[Selection]:
            summary, records = log.summary(name), log.fetch({name: seqs})
            if not summary or not records:
                return []
            return [Selection(name, summary.user_id, records, whole=len(records) == summary.messages)]

        found = log.older(before, EXPIRY_BATCH, session_id)
        for name, seqs in places_of(found).items():
            self._erase(log.owner_of(name), name, partial(select, name, seqs), cause=Cause.AGE)
        return len(found)

    def replace(
        self, session_id: str, user_id: str | None, message_id: str, edit: Callable[[Record], Record]
    ) -> Record:
        """Put `edit`'s result in a message's place. The old text goes as if it had been forgotten."""
        log, owner = self._log, self._log.owner_of(session_id)
        with log.transaction(owner, session_id):
            if user_id:
                Backend.check_owner(log.owner_of(session_id), user_id)
            old = next(iter(log.find(session_id, [message_id])), None)
            if old is None or (user_id and owner != user_id):
                raise InvalidInputError("That session has no such message. browse() lists its messages and their ids.")
            log.replace_record(new := edit(old))
            self._enter(Selection(session_id, owner, [old]))
            unnoted = erase_notes(log, owner, {session_id: [old.seq]}, is_trim=False)
        self._let_go([Selection(session_id, owner, [old])], {session_id: [old.seq]} | unnoted)
        log.scrub()
        return new

    def _erase(
        self,
        user_id: str | None,
        session_id: str | None,
        select: Callable[[], list[Selection]],
        *,
        pins: bool = False,
        cause: Cause = Cause.ASKED,
    ) -> int:
        log, count, unnoted = self._log, 0, dict[str, list[int]]()
        receipts = []
        with log.transaction(user_id, session_id):
            if selected := select():
                seqs = {selection.session_id: [record.seq for record in selection.records] for selection in selected}
                unnoted = erase_notes(log, user_id, seqs, is_trim=cause is not Cause.ASKED)
                receipts = [self._enter(selection, cause) for selection in selected if cause is not Cause.ROOM]
                count = log.delete(
                    {item.session_id: None if item.whole else seqs[item.session_id] for item in selected}
                )
                for item in selected:
                    if item.with_pins and (left := log.summary(item.session_id)) and not left.messages:
                        for pin in log.pins(session_id=item.session_id):
                            log.set_pin(pin.key, None, session_id=item.session_id)
            if pins and user_id:
                log.delete_pins(user_id)
        for receipt in receipts if cause is Cause.ASKED else ():
            ERASE.give(receipt)
        self._let_go(selected, unnoted)
        return count

    def _enter(self, selection: Selection, cause: Cause = Cause.ASKED) -> ErasureReceipt:
        ledger, records = Ledger(self._log), selection.records
        digests = {digest(name) for record in records for name in (record.id, id_in_thread(record))}
        if ledger.may_have_threads(selection.session_id, records):
            ledger.record(selection.session_id, Erasure(digests, selection.whole, is_expiry=cause is Cause.AGE))
        roots = {record.branch.partition(":")[0] for record in records if record.branch}
        return ErasureReceipt(selection.session_id, selection.whole, digests, roots)


def oldest_turns(records: Sequence[Record], limit: int) -> Sequence[Record]:
    """The whole turns to delete so that at most `limit` records stay. The latest turn always stays."""
    cut = max(0, len(records) - limit)
    while 0 < cut < len(records) and records[cut].turn_id == records[cut - 1].turn_id:
        cut += 1
    if cut == len(records):
        while cut and records[cut - 1].turn_id == records[-1].turn_id:
            cut -= 1
    return records[:cut]
