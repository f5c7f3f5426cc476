"""`Memory.recall`: the window, the pins and the search, fitted into the budget."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace

from langchain_core.messages import BaseMessage

from conversational.backends.base import Backend
from conversational.clock import Clock
from conversational.display import counted
from conversational.errors import NOT_READABLE, MemoryRecallError, failures
from conversational.memory.cache import ScopeCache
from conversational.memory.pinning import pins_for
from conversational.memory.receipts import RECALL, Moment, RecallReceipt, RecallRequest, Seen
from conversational.memory.retriever import Request, Retriever
from conversational.memory.scope import Scope, ScopeKey
from conversational.messages import annotations_of, to_message
from conversational.options import Options
from conversational.recall import replay
from conversational.recall.branches import Branch
from conversational.recall.budget import OVER_BUDGET, Retrieved, fit
from conversational.recall.prompt import dates_of
from conversational.recall.window import Supplied, Window, recent_window
from conversational.records import Dates, Dropped, Hit, Recall, Record

# Links to images and files are often signed, and expire.
_LINK_SECONDS = 3600


def recall(
    log: Backend,
    scopes: ScopeCache,
    retriever: Retriever,
    query: str,
    session_id: str,
    user_id: str | None,
    messages: Sequence[BaseMessage],
    options: Options,
    *,
    explain: str | None,
    is_trimmed: bool,
) -> Recall:
    turn = RECALL.request() or RecallRequest()
    request = Request(
        query, options.long_term_messages, options.min_similarity, options.profile_tokens, options.zone,
        now=turn.moment.at if turn.moment else time.time(), explain=explain, wants_summary=turn.has_trimmed,
    )  # fmt: skip
    search = retriever.start(request)  # The query is embedded while all that follows is done.
    supplied = Supplied(messages, session_id, turn.new_messages, continues=turn.continues)
    key = ScopeKey.widest(session_id, user_id if search else None)

    def hidden() -> set[int]:
        return _out_of_view(scope, session_id, branch, turn.moment)

    def read_window() -> Window:
        window = _window(scope, turn, supplied, hidden(), options, request.now, replayed)
        if search:
            search.prepare(scope, lambda: hidden() | scope.outside(options.where), window, supplied)
        return window

    replayed: set[int] = set()
    with scopes.open_for_turn(log, key, session_id, user_id) as scope:
        branch = turn.branch and scope.lineage.placed(session_id, turn.branch)
        had_session, revision, removals = session_id in scope.summaries, scope.revision, scope.removals
        last_seq = scope.last_seq
        if turn.new_messages is not None:
            unfinished = scope.replayed.pop(session_id, set())
            scope.refused |= set() if turn.moment else unfinished
        window = read_window()
    if search:
        search.wait(for_turn=True)

    pins = [
        pin for pin in pins_for(log, session_id, user_id) if not turn.moment or _digest(pin.key) in turn.moment.pins
    ]
    with scopes.locked(scope):
        if search:
            scope.refresh(log)  # Another process may have erased something meanwhile.
        if scope.removals != removals:
            window = read_window()
        if replayed:
            scope.replayed[session_id] = replayed
        errors = [f"{NOT_READABLE} {counted(len(scope.unreadable), 'message')} left out."] if scope.unreadable else []
        retrieved = search.for_turn() if search else Retrieved()
        errors += search.errors if search else []
        retrieved.dropped[:0] = [Dropped(record.id, OVER_BUDGET, record.text[:200]) for record in window.overflow]
        dates, inline = (
            _dates(window, Clock(options.zone, scope.latest_offset, request.now)),
            options.placement == "inline",
        )
        result = fit(pins, window.turns, retrieved, dates, options.max_context_tokens, options.profile_tokens, inline)
        shown = _as_seen(scope, [*window.records, *_records_of(scope, [*result.relevant, *result.profile])])
        if explain is not None:
            result = replace(result, dropped=[_explanation(scope, explain, result, window, hidden(), options)])
    if failures(errors) and options.fail_on_recall_error:
        raise MemoryRecallError(" ".join(errors))
    moment = turn.moment or Moment(request.now, last_seq, [_digest(pin.key) for pin in pins])
    RECALL.give(
        RecallReceipt(
            log, session_id, user_id, moment, branch, window.older, window.question_ids, _unanswered_turn(window),
            shown, revision, had_session, is_trimmed, accept_attachments=replayed.clear,
        )
    )  # fmt: skip
    return replace(result, errors=errors)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:8]


def _dates(window: Window, clock: Clock) -> Dates:
    days = [clock.local(r.at, annotations_of(r).offset).date() for r in reversed(window.records) if r.role != "tool"]
    return dates_of(clock.now(), days)


def _out_of_view(scope: Scope, session_id: str, branch: Branch | None, moment: Moment | None) -> set[int]:
    """The `seq`s of abandoned branches, and for a resumed turn those stored since it began."""
    hidden = scope.lineage.abandoned(session_id, branch)
    if moment and moment.last_seq < scope.last_seq:
        hidden.update(record.seq for record in scope.records() if record.seq > moment.last_seq)
    return hidden


def _window(
    scope: Scope,
    turn: RecallRequest,
    supplied: Supplied,
    hidden: set[int],
    options: Options,
    now: float,
    replayed: set[int],
) -> Window:
    """`replayed` gets the `seq`s of the records whose attachments a turn is shown."""

    def to_replay(record: Record) -> BaseMessage:
        message = replay.without_quotations(to_message(record))
        if turn.new_messages is None or not (attachments := replay.attachments_of(message)):
            return message
        if record.seq in scope.refused or (now - record.at > _LINK_SECONDS and any(map(replay.is_link, attachments))):
            return replay.without_attachments(message)
        replayed.add(record.seq)
        return message

    records, by_id = scope.sessions.get(supplied.session_id, []), scope.by_id.get(supplied.session_id, {})
    count, budget = options.short_term_messages, options.max_context_tokens
    return recent_window(records, by_id, count, budget, hidden, supplied, to_replay)


def _unanswered_turn(window: Window) -> str | None:
    """The id of the turn that an earlier attempt at this question began."""
    if window.question_ids and window.last_turn and all(record.role == "user" for record in window.last_turn):
        return window.last_turn[0].turn_id
    return None


def _records_of(scope: Scope, hits: Sequence[Hit]) -> list[Record]:
    """The messages that these hits quote, and those that their notes were made from."""
    places = [(hit.session_id, hit._seq) for hit in [*hits, *(hit.partner for hit in hits if hit.partner)]]
    places += [place for hit in hits for place in hit._sources]
    return [record for place in places if (record := scope.find(*place))]


def _as_seen(scope: Scope, records: Sequence[Record]) -> dict[str, Seen]:
    shown: dict[str, Seen] = {}
    for record in records:
        if (name := record.session_id) not in shown:
            held = scope.sessions[name]
            shown[name] = Seen(len(held), held[-1].seq, scope.summaries[name].edits, {})
        shown[name].texts[record.seq] = hash(record.text)
    return shown


def _explanation(
    scope: Scope, wanted: str, result: Recall, window: Window, hidden: set[int], options: Options
) -> Dropped:
    """Why one message, named by its id or by some of its words, is or is not in the recall."""
    record = scope.lookup(wanted)
    if record is None:
        whose = "user's" if scope.key.user_id else "session's; pass user_id for the user's other sessions"
        return Dropped(wanted, f"no such message is among this {whose}")
    hits = [*result.relevant, *(hit.partner for hit in result.relevant if hit.partner)]
    reason = next((item.reason for item in result.dropped if item.id == record.id), None)
    if any(hit._seq == record.seq for hit in hits):
        reason = "it is recalled, as a hit"
    elif any(hit._seq == record.seq for hit in result.profile):
        reason = "it is recalled, in the profile"
    elif record.seq in window.seqs and not reason:
        reason = "it is in the recent window"
    elif record.seq in hidden:
        reason = "it is on a branch that its thread has abandoned"
    elif record.seq in scope.outside(options.where):
        reason = "its metadata does not match `where`"
    return Dropped(record.id, reason or "it is outside the window, and was not searched for", record.text[:200])
