"""`Memory.recall`: the window, the pins and the search, fitted into the budget."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from langchain_core.messages import BaseMessage

from conversational.backends.store import Store
from conversational.clock import Clock
from conversational.digests import wording_of
from conversational.display import counted
from conversational.errors import NOT_READABLE, MemoryRecallError, StorageError, failures
from conversational.memory.browsing import Bounds
from conversational.memory.explaining import explanation
from conversational.memory.keys import ScopeKey
from conversational.memory.ledger import Ledger
from conversational.memory.pinning import pins_for
from conversational.memory.policy import Policy
from conversational.memory.receipts import RECALL, Moment, RecallReceipt, RecallRequest, Shown
from conversational.memory.searching import Limits, Request, as_query
from conversational.memory.windows import Attachments, Tail, read_tail
from conversational.messages import annotations_of
from conversational.options import Options
from conversational.recall.budget import OVER_BUDGET, Retrieved, fit
from conversational.recall.prompt import dates_of, with_later
from conversational.recall.window import Supplied, Window
from conversational.records import Dates, Dropped, Hit, Pin, Recall, Session

if TYPE_CHECKING:
    from conversational.memory.engine import Engine
    from conversational.memory.search import Search


@dataclass(frozen=True)
class Recaller:
    """One call of `recall`. There is an `engine` only if something is to be ranked."""

    log: Store
    policy: Policy
    engine: Engine | None
    attachments: Attachments
    session_id: str
    user_id: str | None
    options: Options
    turn: RecallRequest

    def recall(self, query: str, messages: Sequence[BaseMessage], explain: str | None) -> Recall:
        log, session_id, user_id, options, turn = self.log, self.session_id, self.user_id, self.options, self.turn
        key, request = ScopeKey.widest(session_id, user_id), self._request(query)
        # The query is embedded meanwhile.
        search = self.engine.search(key, request, for_turn=True) if self.engine else None
        supplied = Supplied(
            messages, session_id, turn.new_messages, continues=turn.continues, redact=self.policy.redacted
        )
        first = summary = claim(log, session_id, user_id, writes=turn.claims)
        replays = (
            None if turn.new_messages is None else self.attachments.begin_turn(session_id, is_resumed=bool(turn.moment))
        )
        read = partial(
            read_tail, log, turn=turn, supplied=supplied, options=options, now=request.now, oldest=self.policy.oldest(),
            attachments=replays,
        )  # fmt: skip

        limits = self._limits(tail := read(summary), supplied)
        if search:
            search.prepare(limits)
        shared = self._shared(search, request, limits)
        with ExitStack() as locks:
            scope = locks.enter_context(search.locked()) if search and search.is_needed else None
            if scope and _state(scope.summaries.get(session_id)) != _state(summary):
                summary = log.summary(session_id)
                log.check_owner(summary.user_id if summary else None, user_id)
                limits = self._limits(tail := read(summary), supplied)
            pins, erasures = self._pins()
            finding = search.find(scope, limits) if search and scope else None
            retrieved, window = finding.for_turn() if finding else Retrieved(), tail.window
            retrieved.dropped[:0] = [Dropped(record.id, OVER_BUDGET, record.text[:200]) for record in window.overflow]
            retrieved.shared, retrieved.shared_pins = shared.hits, shared.pins
            offset = annotations_of(tail.latest).offset if tail.latest else 0
            clock = Clock(options.zone, scope.catalog.layout.latest_offset if scope else offset, request.now)
            budgets, is_inline = (options.max_context_tokens, options.profile_tokens), options.placement == "inline"
            result = fit(
                pins, window.turns, retrieved, _dates(window, clock), *budgets, is_inline, options.notes_tokens
            )

            shown = {(r.session_id, r.seq): Shown(wording_of(r.role, r.text), r.at) for r in window.records}
            shown |= shared.shown
            shown |= finding.sources([*result.relevant, *result.profile, *result.actions]) if finding else {}
            last_seq = max(summary.last_seq if summary else 0, scope.catalog.last_seq if scope else 0, shared.last_seq)
            if explain is not None:
                result = replace(result, dropped=[explanation(log, self.policy, key, explain, result, limits, finding)])
        errors = list(dict.fromkeys([*(search.errors if search else ()), *shared.errors]))
        if tail.unreadable and not any(error.startswith(NOT_READABLE) for error in errors):
            errors.append(f"{NOT_READABLE} {counted(tail.unreadable, 'message')} left out.")
        if failures(errors) and options.fail_on_recall_error:
            raise MemoryRecallError(" ".join(errors))
        moment = turn.moment or Moment(request.now, last_seq, [_digest(pin.key) for pin in (*pins, *shared.pins)])
        RECALL.give(
            RecallReceipt(
                log, session_id, user_id, moment, tail.branch, window.older, window.question_ids,
                _unanswered_turn(window), shown, first, erasures, self.policy,
                accept_attachments=(replays[1] if replays else set()).clear,
            )
        )  # fmt: skip
        return replace(result, errors=errors, _placement=options.placement)

    def _request(self, query: str) -> Request:
        options, moment = self.options, self.turn.moment
        return Request(
            self.policy.redacted(as_query(query)), options.long_term_messages, options.min_similarity,
            options.profile_tokens, options.zone, now=moment.at if moment else time.time(),
            wants_summary=self.turn.has_trimmed, wants_actions=bool(options.remember_tools),
        )  # fmt: skip

    def _limits(self, tail: Tail, supplied: Supplied) -> Limits:
        bounds, moment = Bounds(self.options.where).since(self.policy.oldest()), self.turn.moment
        return Limits(bounds, tail.window, supplied, tail.branch, moment.last_seq if moment else None)

    def _pins(self) -> tuple[list[Pin], int | None]:
        """The turn's pins; and if there are any, the session's count of erasures from before they were read."""
        read = partial(pins_for, self.log, self.session_id, self.user_id, self.policy.oldest())
        if not read():
            return [], None
        erasures = Ledger(self.log).histories([self.session_id])[self.session_id].count
        return self._as_at_the_start(read()), erasures

    def _as_at_the_start(self, pins: list[Pin]) -> list[Pin]:
        return [pin for pin in pins if not self.turn.moment or _digest(pin.key) in self.turn.moment.pins]

    def _shared(self, own: Search | None, request: Request, limits: Limits) -> _Shared:
        """Each scope is locked by itself, and before the user's own is."""
        shared = _Shared()
        for team in self.options.shared:
            shared.pins += self._as_at_the_start(pins_for(self.log, None, team))
            if not (self.engine and own and request.limit and request.text):
                continue
            only_hits = replace(request, profile_tokens=0, wants_actions=False)
            search = self.engine.search(ScopeKey(None, team), only_hits, for_turn=True, beside=own)
            window = Window(last_turn=limits.window.last_turn)
            theirs = Limits(limits.bounds, window, last_seq=limits.last_seq, is_shared=True)
            search.prepare(theirs)
            with search.locked() as scope:
                if finding := search.find(scope, theirs):
                    shared.hits += (hits := finding.for_sharing())
                    shared.shown |= finding.sources(with_later(hits))
                shared.last_seq = max(shared.last_seq, scope.catalog.last_seq)
            shared.errors += search.errors
        if len(self.options.shared) > 1:  # Scores of different scopes do not compare.
            shared.hits = sorted(shared.hits, key=lambda hit: -hit.similarity)[: request.limit]
        return shared


@dataclass
class _Shared:
    """What the shared memories give a turn."""

    pins: list[Pin] = field(default_factory=list)
    hits: list[Hit] = field(default_factory=list)
    shown: dict[tuple[str, int], Shown] = field(default_factory=dict)
    last_seq: int = 0
    errors: list[str] = field(default_factory=list)


def claim(log: Store, session_id: str, user_id: str | None, *, writes: bool = True) -> Session | None:
    """The session, once it is known to be this user's. One that is nobody's yet becomes theirs, if it `writes`."""
    summary = log.summary(session_id)
    if writes and user_id and not (summary and summary.user_id):
        try:
            with log.transaction(user_id, session_id):
                log.append(session_id, user_id, [])
        except StorageError:  # Storage that cannot be written can still be read by those who may.
            pass
        summary = log.summary(session_id)
    log.check_owner(summary.user_id if summary else None, user_id)
    return summary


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
