"""Decide what an erasure covers. A filter never widens by accident."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from conversational.backends.base import Backend
from conversational.errors import InvalidInputError
from conversational.inputs import UNSET, as_timestamp, filter_id
from conversational.records import Record


@dataclass(frozen=True)
class Doomed:
    """What goes of one session."""

    owner: str | None
    seqs: list[int]
    whole: bool


@dataclass(frozen=True)
class Target:
    session_id: str | None
    user_id: str | None
    turn_id: str | None
    before: float | None

    @classmethod
    def parse(
        cls,
        session_id: object = UNSET,
        user_id: object = UNSET,
        turn_id: object = UNSET,
        before: object = UNSET,
        all_sessions: object = False,
    ) -> Target:
        target = cls(
            filter_id(session_id, "session_id"),
            filter_id(user_id, "user_id"),
            filter_id(turn_id, "turn_id"),
            None if before is UNSET else as_timestamp(before, "before"),
        )
        if not (target.session_id or target.user_id or target.turn_id):
            if target.before is None:
                raise InvalidInputError("Say what to forget: pass session_id, user_id, turn_id or before.")
            if all_sessions is not True:
                raise InvalidInputError(
                    "`before` alone erases from every session. Confirm that with all_sessions=True."
                )
        return target

    @property
    def is_whole_user(self) -> bool:
        return self.session_id is None and self.turn_id is None and self.before is None

    def select(self, log: Backend) -> dict[str, Doomed]:
        whole = self.turn_id is None and self.before is None
        doomed = {}
        for session in log.sessions(session_id=self.session_id, user_id=self.user_id):
            seqs = [record.seq for record in log.read(session.session_id) if self._covers(record)]
            if seqs or whole:
                doomed[session.session_id] = Doomed(session.user_id, seqs, whole)
        return doomed

    def _covers(self, record: Record) -> bool:
        return self.turn_id in (None, record.turn_id) and (self.before is None or record.at < self.before)


def oldest_turns(records: Sequence[Record], limit: int) -> Sequence[Record]:
    """The whole turns to delete so that at most `limit` records stay. The latest turn always stays."""
    cut = max(0, len(records) - limit)
    while 0 < cut < len(records) and records[cut].turn_id == records[cut - 1].turn_id:
        cut += 1
    if cut == len(records):
        while cut and records[cut - 1].turn_id == records[-1].turn_id:
            cut -= 1
    return records[:cut]
