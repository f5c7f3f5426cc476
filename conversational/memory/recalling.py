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
from conversational.memory.retriever import Request, Retriever
from conversational.memory.scope import Scope, ScopeKey
from conversational.memory.turn_context import Moment, Seen, TurnContext, context_of
from conversational.messages import annotations_of, to_message
from conversational.options import Options
from conversational.recall import replay
from conversational.recall.budget import OVER_BUDGET, Retrieved, fit
from conversational.recall.prompt import dates_of
from conversational.recall.window import Supplied, Window, recent_window
from conversational.records import Dropped, Hit, Recall, Record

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
    explain: str | None = None,
) -> Recall:
    context = context_of(session_id) or TurnContext(session_id)
    moment = context.moment
    request = Request(
        query, options.long_term_messages, options.min_similarity, options.profile_tokens, options.zone,
        now=moment.at if moment else time.time(), explain=explain, wants_summary=context.has_trimmed,
    )  # fmt: skip
    search = retriever.start(request)  # The query is embedded while all that follows is done.
    supplied = Supplied(messages, session_id, context.new_messages, continues=context.continues)
    key = ScopeKey.widest(session_id, user_id if search else None)
    with scopes.open_for_turn(log, key, session_id, user_id) as scope:
        hidden = _out_of_view(scope, context)
        window = _window(scope, context, supplied, hidden, options, request.now)
        clock = Clock(options.zone, scope.latest_offset, request.now)
        context.had_session, context.revision = session_id in scope.summaries, scope.revision
        context.shown = {}
        _note_shown(scope, context, window.records)
        errors = [f"{NOT_READABLE} {counted(len(scope.unreadable), 'message')} left out."] if scope.unreadable else []
        if search:
            search.prepare(scope, hidden | scope.outside(options.where), window, supplied)
        last_seq = scope.last_seq
    pins = [pin for pin in pins_for(log, session_id, user_id) if not moment or _digest(pin.key) in moment.pins]
    context.moment = moment or Moment(request.now, last_seq, [_digest(pin.key) for pin in pins])
    days = [clock.local(r.at, annotations_of(r).offset).date() for r in reversed(window.records) if r.role != "tool"]
    dates, retrieved = dates_of(clock.now(), days), Retrieved()

    if search:
        search.wait(for_turn=True)
    with scopes.locked(scope):
        if search:
            retrieved, errors = search.for_turn(), errors + search.errors
        retrieved.dropped[:0] = [Dropped(record.id, OVER_BUDGET, record.text[:200]) for record in window.overflow]
        inline = options.placement == "inline"
        result = fit(pins, window.turns, retrieved, dates, options.max_context_tokens, options.profile_tokens, inline)
        _note_shown(scope, context, _records_of(scope, [*result.relevant, *result.profile]))
        if explain is not None:
            result = replace(result, dropped=[_explanation(scope, explain, result, window, hidden, options)])
    if failures(errors) and options.fail_on_recall_error:
        raise MemoryRecallError(" ".join(errors))
    return replace(result, errors=errors)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:8]


def _out_of_view(scope: Scope, context: TurnContext) -> set[int]:
    """The `seq`s of abandoned branches, and for a resumed turn those stored since it began."""
    if context.branch:
        context.branch = scope.lineage.placed(context.session_id, context.branch)
    hidden = scope.lineage.abandoned(context.session_id, context.branch)
    if context.moment and context.moment.last_seq < scope.last_seq:
        hidden.update(record.seq for record in scope.records() if record.seq > context.moment.last_seq)
    return hidden


def _window(
    scope: Scope, context: TurnContext, supplied: Supplied, hidden: set[int], options: Options, now: float
) -> Window:
    session_id, is_turn = context.session_id, context.new_messages is not None
    last_turn, last_replayed = scope.replayed.get(session_id, (None, set()))
    if is_turn and last_turn and not last_turn.has_finished and not context.moment:
        scope.refused |= last_replayed
    replayed: set[int] = set()

    def to_replay(record: Record) -> BaseMessage:
        message = to_message(record)
        if not is_turn or not (attachments := replay.attachments_of(message)):
            return message
        if record.seq in scope.refused or (now - record.at > _LINK_SECONDS and any(map(replay.is_link, attachments))):
            return replay.without_attachments(message)
        replayed.add(record.seq)
        return message

    records, by_id = scope.sessions.get(session_id, []), scope.by_id.get(session_id, {})
    count, budget = options.short_term_messages, options.max_context_tokens
    window = recent_window(records, by_id, count, budget, hidden, supplied, to_replay)
    if is_turn and (replayed or last_turn):
        scope.replayed[session_id] = (context, replayed)
    context.older, context.question_ids = window.older, window.question_ids
    if window.question_ids and all(record.role == "user" for record in window.last_turn):
        context.turn_id = window.last_turn[0].turn_id if window.last_turn else context.turn_id
    return window


def _records_of(scope: Scope, hits: Sequence[Hit]) -> list[Record]:
    """The messages that these hits quote, and those that their notes were made from."""
    places = [(hit.session_id, hit._seq) for hit in [*hits, *(hit.partner for hit in hits if hit.partner)]]
    places += [place for hit in hits for place in hit._sources]
    return [record for place in places if (record := scope.find(*place))]


def _note_shown(scope: Scope, context: TurnContext, records: Sequence[Record]) -> None:
    assert context.shown is not None
    for record in records:
        if (name := record.session_id) not in context.shown:
            held = scope.sessions[name]
            context.shown[name] = Seen(len(held), held[-1].seq, scope.summaries[name].edits, {})
        context.shown[name].texts[record.seq] = hash(record.text)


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
