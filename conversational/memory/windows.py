"""Read a turn's recent window from the end of its session."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from uuid import uuid4

from langchain_core.messages import BaseMessage

from conversational.backends.store import Store
from conversational.memory.receipts import RecallRequest
from conversational.messages import legible, to_message
from conversational.options import Options
from conversational.recall import replay
from conversational.recall.branches import Branch, Lineage
from conversational.recall.window import Supplied, Window, recent_window
from conversational.records import UNREADABLE, Record, Session

# Links to images and files are often signed, and expire.
_LINK_SECONDS = 3600
_SPARE_RECORDS, _LONG_WINDOW = 7, 64
_REMEMBERED_SESSIONS = 4096


@dataclass(frozen=True)
class Tail:
    """A window, with what else its records show."""

    window: Window
    # The turn's, with whether it goes back on a stored turn.
    branch: Branch | None
    latest: Record | None = None
    unreadable: int = 0


class Attachments:
    """Which attachments a session's latest turn replayed. If it never finishes, a provider may have refused them."""

    def __init__(self) -> None:
        self._sessions: OrderedDict[str, tuple[set[int], set[int]]] = OrderedDict()

    def begin_turn(self, session_id: str, *, is_resumed: bool) -> tuple[set[int], set[int]]:
        """The `seq`s whose attachments are not to be replayed again; and a set for those that this turn replays."""
        refused, unfinished = self._sessions.pop(session_id, (set(), set()))
        self._sessions[session_id] = state = (refused if is_resumed else refused | unfinished), set[int]()
        if len(self._sessions) > _REMEMBERED_SESSIONS:
            self._sessions.popitem(last=False)
        return state


def read_tail(
    log: Store,
    summary: Session | None,
    turn: RecallRequest,
    supplied: Supplied,
    options: Options,
    now: float,
    oldest: float,
    attachments: tuple[set[int], set[int]] | None,
) -> Tail:
    """It reads further back only while the window wants more. `attachments` are a turn's, from `begin_turn`."""

    def to_replay(record: Record) -> BaseMessage:
        message = replay.without_quotations(to_message(record))
        if attachments is None or not (attached := replay.attachments_of(message)):
            return message
        if record.seq in attachments[0] or (now - record.at > _LINK_SECONDS and any(map(replay.is_link, attached))):
            return replay.without_attachments(message)
        attachments[1].add(record.seq)
        return message

    session_id, count = supplied.session_id, options.short_term_messages
    size = (_LONG_WINDOW if count is None else min(count, _LONG_WINDOW)) + _SPARE_RECORDS
    while True:
        read = log.ends(session_id, size, latest=True) if summary and summary.messages else []
        # Anything later than the summary could be of another user's session of the same id.
        records = legible(
            record for record in read if summary and record.seq <= summary.last_seq and record.at >= oldest
        )
        lineage = Lineage(records)
        branch = turn.branch and lineage.placed(session_id, turn.branch)
        hidden = lineage.abandoned(session_id, branch)
        hidden.update(record.seq for record in records if turn.moment and record.seq > turn.moment.last_seq)
        window = recent_window(records, count, options.max_context_tokens, hidden, supplied, to_replay)
        if len(read) < size or not (window.wants_more or window.is_new_session):
            break
        size *= 4
    if not window.question_ids and records and supplied.made_up_ids and log.find(session_id, supplied.made_up_ids):
        window.question_ids = [str(uuid4()) for _ in supplied.question]
    return Tail(window, branch, records[-1] if records else None, sum(record.role == UNREADABLE for record in records))
