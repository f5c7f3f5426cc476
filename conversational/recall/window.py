"""The recent window: a session's last turns, less those that the caller has supplied."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from conversational.calls import result_digest
from conversational.clock import SITTING_GAP_SECONDS
from conversational.messages import text_of, whole_pairs, wording
from conversational.recall.costs import least_cost
from conversational.records import Record

# A message edited on a fork keeps its id in the thread, so its stored copy gets this and a key after the id.
FORK_MARK = "~fork-"
# How far the window widens past its count, through turns that have no user message.
_WIDENING_TURNS = 4
_DISTINCTIVE_CHARS = 30
# So many of the supplied messages are redacted, to be compared with those that are stored.
_REDACTED_MESSAGES = 16
# What LangChain's `PIIMiddleware` leaves in a stored question. The client resends the original.
_REDACTED = re.compile(r"\[REDACTED_|\*{4}|_hash:")


class Supplied:
    """The messages that the agent will have anyway.

    The last `new_messages` are the question; by default, the user's messages at the end. `continues` says that the
    caller has sent work on that question too, so that it may be stored already.
    """

    def __init__(
        self,
        messages: Sequence[BaseMessage] = (),
        session_id: str = "",
        new_messages: int | None = None,
        *,
        continues: bool = False,
        redact: Callable[[str], str] = str,
    ) -> None:
        def as_stored(message: BaseMessage) -> tuple[str, str]:
            role, text = wording(message)
            return role, redact(text)

        self.session_id, self.continues = session_id, continues
        new = max(0, len(messages) - (new_messages or 0))
        while new_messages is None and new and isinstance(messages[new - 1], HumanMessage):
            new -= 1
        self.earlier_ids = {message.id for message in messages[:new] if message.id}
        self.question = [as_stored(message) for message in messages[new:]]
        self.wordings = Counter(map(wording, messages[: max(0, new - _REDACTED_MESSAGES)]))
        self.wordings.update(map(as_stored, messages[max(0, new - _REDACTED_MESSAGES) : new]))
        self.results = {result_digest(m.tool_call_id, text_of(m)) for m in messages if isinstance(m, ToolMessage)}
        # A message object makes up its own id. Sent again as a new question, it is a new message.
        self.made_up_ids = {
            message.id for message in messages[new:] if message.id and "id" not in message.model_fields_set
        }
        self.question_ids = {m.id: as_stored(m) for m in messages[new:] if m.id and m.id not in self.made_up_ids}
        first = next((message for message in messages if message.type != "system"), None)
        # A transcript that was cut to a length may open with a reply, and lack its question.
        self.opening_reply = first if isinstance(first, AIMessage) else None

    def has_id(self, record: Record) -> bool:
        """An id vouches for an earlier message in any words, as before redaction; for a question, only in its own."""
        known_as = record.id.partition(FORK_MARK)[0]
        is_supplied = known_as in self.earlier_ids or self.question_ids.get(known_as) == (record.role, record.text)
        return is_supplied and record.session_id == self.session_id


@dataclass
class Window:
    """A session's last turns, as `recent_window` finds them."""

    # What memory adds, oldest first.
    turns: list[list[BaseMessage]] = field(default_factory=list)
    # The ids of those messages that are older than one that the caller supplied.
    older: set[str | None] = field(default_factory=set)
    # Every record that the agent gets, from memory or from the caller.
    seqs: set[int] = field(default_factory=set)
    # The next turn back, if the budget cut the window short.
    overflow: list[Record] = field(default_factory=list)
    # The ids to store the new question under, if not its own: an earlier attempt's, or fresh ones.
    question_ids: list[str] = field(default_factory=list)
    last_turn: list[Record] = field(default_factory=list)
    # The records of `seqs`, latest first.
    records: list[Record] = field(default_factory=list)
    # Whether the session has had at most one turn.
    is_new_session: bool = False
    # Whether it would have taken earlier records too, had there been any.
    wants_more: bool = False

    @property
    def is_in_mid_sitting(self) -> bool:
        """Whether a conversation is under way, so that "continue" is about its last reply."""
        return not self.is_new_session and any(time.time() - r.at < SITTING_GAP_SECONDS for r in self.last_turn)


def turns_backwards(records: Sequence[Record], hidden: Collection[int] = ()) -> Iterator[list[Record]]:
    """Turns, latest first. Several exchanges stored in one call count as several."""
    turn: list[Record] = []
    for record in reversed(records):
        if record.seq in hidden or record.role not in ("user", "assistant", "tool"):
            continue
        if turn and turn[-1].role != "tool":
            opens = turn[-1].role == "user"
            # A reply stored by itself belongs with the question before it.
            if (opens and record.role != "user") or (
                record.turn_id != turn[-1].turn_id and (opens or record.role == "assistant")
            ):
                yield turn[::-1]
                turn = []
        turn.append(record)
    if turn:
        yield turn[::-1]


def recent_window(
    records: Sequence[Record],
    count: int | None,
    budget: int | None,
    hidden: Collection[int],
    supplied: Supplied,
    to_message: Callable[[Record], BaseMessage],
) -> Window:
    window, unmatched = Window(), supplied.wordings.copy()
    counted = spent = widened = 0
    passed_supplied = passed_opening = False
    turns = turns_backwards(records, hidden)
    for turn in turns:
        present = _take_matches(turn, supplied, unmatched)
        cut = not passed_opening and _is_cut_off(turn, supplied, unmatched)
        passed_opening = passed_opening or cut
        if not window.last_turn:
            window.last_turn = turn
            if _is_earlier_attempt(turn, present, supplied, records):
                window.question_ids, present = [record.id for record in turn if record.role == "user"], True
        if count is not None and counted >= count:
            opens_with_user = not window.turns or isinstance(window.turns[-1][0], HumanMessage)
            if opens_with_user or (widened := widened + 1) > _WIDENING_TURNS:
                break
        messages = whole_pairs([to_message(record) for record in turn])
        missing = [message for message in messages if message.type == "human"] if cut else [] if present else messages
        passed_supplied = passed_supplied or present or cut
        if missing:
            spent += 0 if budget is None else least_cost(missing, budget)
            if budget is not None and spent > budget and window.turns:
                window.overflow = turn
                break
            window.turns.append(missing)
            window.older.update(message.id for message in missing if passed_supplied)
        window.seqs.update(record.seq for record in turn)
        window.records += reversed(turn)
        counted += sum(message.type != "tool" and not getattr(message, "tool_calls", None) for message in messages)
    else:
        window.wants_more = True
    window.turns.reverse()
    window.is_new_session = len(list(islice(turns_backwards(records, hidden), 2))) < 2
    return window


def _take_matches(turn: Sequence[Record], supplied: Supplied, unmatched: Counter[tuple[str, str]]) -> bool:
    """Whether the caller has any of this turn. Each supplied message vouches for one record only."""
    present = False
    for record in turn:
        if record.text and unmatched[record.role, record.text] > 0:
            unmatched[record.role, record.text] -= 1
            # A short reply such as "Okay." may match by chance.
            distinctive = record.role == turn[0].role or len(record.text) > _DISTINCTIVE_CHARS
            present = present or distinctive or _REDACTED.search(turn[0].text) is not None
        present = present or supplied.has_id(record)
    return present


def _is_cut_off(turn: Sequence[Record], supplied: Supplied, unmatched: Counter[tuple[str, str]]) -> bool:
    """Whether the caller's messages begin with this turn's reply. Of several alike, that is the last to be matched."""
    reply, last = supplied.opening_reply, turn[-1]
    if reply is None or turn[0].role != "user" or supplied.has_id(turn[0]):
        return False
    return last.id == reply.id or ((last.role, last.text) == wording(reply) and not unmatched[wording(reply)])


def _is_earlier_attempt(turn: Sequence[Record], present: bool, supplied: Supplied, records: Sequence[Record]) -> bool:
    """Whether the last stored turn asked what is being asked now, and is being continued or regenerated."""
    asked = [(record.role, record.text) for record in turn if record.role == "user"]
    if len(asked) == len(turn) or supplied.continues:
        return asked == supplied.question or (present and not supplied.question)
    # A client that resends its transcript would have included that turn, had it accepted the reply.
    resends = any((record.role, record.text) in supplied.wordings for record in records[-len(turn) - 4 : -len(turn)])
    return bool(asked) and asked == supplied.question and resends and not present
