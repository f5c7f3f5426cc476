"""`Memory.recall`: the window, the pins and the search, fitted into the budget."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from langchain_core.messages import BaseMessage

from conversational.backends.store import Store
from conversational.clock import Clock
from conversational.digests import wording_of
from conversational.display import counted
from conversational.errors import NOT_READABLE, MemoryRecallError, StorageError, failures
from conversational.memory.browsing import Bounds
from conversational.memory.keys import ScopeKey
from conversational.memory.ledger import Ledger
from conversational.memory.pinning import pins_for
from conversational.memory.receipts import RECALL, Moment, RecallReceipt, RecallRequest
from conversational.memory.searching import Limits, Request
from conversational.memory.windows import Attachments, Tail, read_tail
from conversational.messages import annotations_of, readable
from conversational.options import Options
from conversational.recall.budget import OVER_BUDGET, Retrieved, fit
from conversational.recall.prompt import dates_of
from conversational.recall.window import Supplied, Window
from conversational.records import Dates, Dropped, Pin, Recall, Session

if TYPE_CHECKING:
    from conversational.memory.engine import Engine
    from conversational.memory.finding import Finding


def recall(
    log: Store,
    engine: Engine | None,
    attachments: Attachments,
    query: str,
    session_id: str,
    user_id: str | None,
    messages: Sequence[BaseMessage],
    options: Options,
    *,
    explain: str | None,
    is_trimmed: bool,
) -> Recall:
    turn, key = RECALL.request() or RecallRequest(), ScopeKey.widest(session_id, user_id)
    request = Request(
        query, options.long_term_messages, options.min_similarity, options.profile_tokens, options.zone,
        now=turn.moment.at if turn.moment else time.time(), wants_summary=turn.has_trimmed,
    )  # fmt: skip
    search = engine.search(key, request, for_turn=True) if engine else None  # The query is embedded meanwhile.
    supplied = Supplied(messages, session_id, turn.new_messages, continues=turn.continues)
    first = summary = claim(log, session_id, user_id)
    replays = None if turn.new_messages is None else attachments.begin_turn(session_id, is_resumed=bool(turn.moment))
    read = partial(read_tail, log, turn=turn, supplied=supplied, options=options, now=request.now, attachments=replays)

    def limits_of(tail: Tail) -> Limits:
        last_seq = turn.moment.last_seq if turn.moment else None
        return Limits(Bounds(options.where), tail.window, supplied, tail.branch, last_seq)

    limits = limits_of(tail := read(summary))
    if search:
        search.prepare(limits)
    with ExitStack() as locks:
        scope = locks.enter_context(search.locked()) if search and search.is_needed else None
        if scope and _state(scope.summaries.get(session_id)) != _state(summary):
            summary = log.summary(session_id)
            log.check_owner(summary.user_id if summary else None, user_id)
            limits = limits_of(tail := read(summary))
        pins, erasures = _read_pins(log, session_id, user_id, turn.moment)
        finding = search.find(scope, limits) if search and scope else None
        retrieved, window = finding.for_turn() if finding else Retrieved(), tail.window
        retrieved.dropped[:0] = [Dropped(record.id, OVER_BUDGET, record.text[:200]) for record in window.overflow]
        offset = annotations_of(tail.latest).offset if tail.latest else 0
        dates = _dates(
            window, Clock(options.zone, scope.catalog.layout.latest_offset if scope else offset, request.now)
        )
        is_inline = options.placement == "inline"
        result = fit(
            pins, window.turns, retrieved, dates, options.max_context_tokens, options.profile_tokens, is_inline
        )

        shown = {(record.session_id, record.seq): wording_of(record.role, record.text) for record in window.records}
        shown |= finding.wordings([*result.relevant, *result.profile]) if finding else {}
        last_seq = max(summary.last_seq if summary else 0, scope.catalog.last_seq if scope else 0)
        if explain is not None:
            result = replace(result, dropped=[_explanation(log, key, explain, result, limits, finding)])
    errors = search.errors if search else []
    if tail.unreadable and not any(error.startswith(NOT_READABLE) for error in errors):
        errors.append(f"{NOT_READABLE} {counted(tail.unreadable, 'message')} left out.")
    if failures(errors) and options.fail_on_recall_error:
        raise MemoryRecallError(" ".join(errors))
    moment = turn.moment or Moment(request.now, last_seq, [_digest(pin.key) for pin in pins])
    RECALL.give(
        RecallReceipt(
            log, session_id, user_id, moment, tail.branch, window.older, window.question_ids, _unanswered_turn(window),
            shown, first is not None, erasures, is_trimmed, accept_attachments=(replays[1] if replays else set()).clear,
        )
    )  # fmt: skip
    return replace(result, errors=errors)


def claim(log: Store, session_id: str, user_id: str | None) -> Session | None:
    """The session, once it is known to be this user's. One that is nobody's yet becomes theirs."""
    summary = log.summary(session_id)
    if user_id and not (summary and summary.user_id):
        try:
            with log.transaction(user_id, session_id):
                log.append(session_id, user_id, [])
        except StorageError:  # Storage that cannot be written can still be read by those who may.
            pass
        summary = log.summary(session_id)
    log.check_owner(summary.user_id if summary else None, user_id)
    return summary


def _read_pins(log: Store, session_id: str, user_id: str | None, moment: Moment | None) -> tuple[list[Pin], int | None]:
    """The turn's pins; and if there are any, the session's count of erasures from before they were read."""
    if not pins_for(log, session_id, user_id):
        return [], None
    erasures = Ledger(log).histories([session_id])[session_id].count
    return [
        pin for pin in pins_for(log, session_id, user_id) if not moment or _digest(pin.key) in moment.pins
    ], erasures


def _state(summary: Session | None) -> object:
    return summary and (summary.user_id, summary.messages, summary.last_seq, summary.edits)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:8]


def _dates(window: Window, clock: Clock) -> Dates:
    days = [clock.local(r.at, annotations_of(r).offset).date() for r in reversed(window.records) if r.role != "tool"]
    return dates_of(clock.now(), days)


def _unanswered_turn(window: Window) -> str | None:
    """The id of the turn that an earlier attempt at this question began."""
    if window.question_ids and window.last_turn and all(record.role == "user" for record in window.last_turn):
        return window.last_turn[0].turn_id
    return None


def _explanation(
    log: Store, key: ScopeKey, wanted: str, result: Recall, limits: Limits, finding: Finding | None
) -> Dropped:
    """Why one message, named by its id or by some of its words, is or is not in the recall."""
    sessions = log.sessions(session_id=key.session_id, user_id=key.user_id)
    records = [readable(record) for summary in sessions for record in log.read(summary.session_id)]
    named = [record for record in records if record.id == wanted]
    named = named or [record for record in records if wanted.casefold() in record.text.casefold()]
    if not named:
        whose = "user's" if key.user_id else "session's; pass user_id for the user's other sessions"
        return Dropped(wanted, f"no such message is among this {whose}")
    record = max(named, key=lambda record: (record.at, record.seq))
    hits = [*result.relevant, *(hit.partner for hit in result.relevant if hit.partner)]
    reason = next((item.reason for item in result.dropped if item.id == record.id and "budget" in item.reason), None)
    if any(hit._seq == record.seq for hit in hits):
        reason = "it is recalled, as a hit"
    elif any(hit._seq == record.seq for hit in result.profile):
        reason = "it is recalled, in the profile"
    elif record.seq in limits.window.seqs:
        reason = reason or "it is in the recent window"
    elif not limits.bounds.admits(record):
        reason = "its metadata does not match `where`"
    elif finding:
        reason = reason or finding.explain(record)
    return Dropped(record.id, reason or "it is outside the window, and was not searched for", record.text[:200])
