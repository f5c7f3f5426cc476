"""One turn, for every front end: its recall, and what the model is shown. docs/architecture.md follows it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain_core.messages import BaseMessage

from conversational.backends import Location
from conversational.clock import Clock
from conversational.concurrency import off_loop
from conversational.errors import (
    EmbedderMismatchError,
    MemoryRecallError,
    SessionOwnerError,
    describe,
    failures,
    with_frames,
)
from conversational.graph.admission import Admission
from conversational.graph.guard import ThreadGuard
from conversational.graph.ids import Ids
from conversational.graph.injection import Injection, position_of
from conversational.graph.revisions import Revisions, revised
from conversational.graph.start import Marker, Start, Thread, next_branch, unbound_marker
from conversational.graph.turn_messages import Keyed, TurnMessages, has_id, latest_request
from conversational.graph.turn_state import Opening, TurnState
from conversational.graph.turn_storing import Storer
from conversational.graph.watching import ToolWatcher, watching
from conversational.memory.memory import Memory
from conversational.memory.receipts import (
    RECALL,
    Moment,
    RecallRequest,
)
from conversational.memory.vector_memory import VectorMemory
from conversational.messages import text_of
from conversational.options import Options, Placement
from conversational.recall.prompt import dates_of
from conversational.recall.trimming import trim
from conversational.records import Pin, Recall

logger = logging.getLogger("conversational")

_running: ContextVar[RunningTurn | None] = ContextVar("conversational_turn", default=None)


def as_memory(memory: Memory | Location, options: Options) -> Memory:
    opened = memory if isinstance(memory, Memory) else VectorMemory(memory)
    if options.enabled:
        off_loop(opened._check)
    return opened


class RunningTurn(TurnState):
    """A turn between its start and its end. A front end makes one, and then calls, in this order:

    1. `check_thread` and `recall`, once each.
    2. `prompt` for each model call, or else it lays `injection` over the state itself.
    3. `messages.observe`, whenever the agent's messages may have changed.
    4. `storer.store`, if the agent finishes.

    With memory off it recalls and stores nothing, and still keeps the thread in step with what has been erased.
    `replaces` says that a node's write replaces the agent's whole list.
    """

    def __init__(
        self, memory: Memory, admission: Admission, start: Start, thread: Thread, *, replaces: bool = False
    ) -> None:
        ids, options = admission
        messages = TurnMessages(start.question, start.earlier, replaces=replaces, resumed=start.resumes)
        self._paused = thread.marker if start.resumes else None
        self._first_marker = marker = _marker_at_start(admission, start, thread)
        opening = Opening(_new_turn_id(admission, start, thread, marker), marker.branch if marker else None)
        guard = ThreadGuard(memory, ids, thread, marker.branch.root if marker else None)
        super().__init__(memory, ids, options, start, thread, messages, opening, guard, running_turn())
        self._asked: list[BaseMessage] = []
        self._has_checked_late_results = False
        self.recalled = Recall()
        self.injection = Injection()
        self.storer = Storer(self)
        self._watcher = ToolWatcher(lambda parent: self.storer.keep) if self.keeps_actions else None

    def check_thread(self, *, began_earlier: bool = False) -> None:
        """Find what the thread may no longer show. `began_earlier` says that the turn's marker is in it already."""
        self.guard.open(self.start, *self._split(), began_earlier=began_earlier or self.start.resumes)
        self.injection = Injection(revisions=self.guard.revisions)

    def recall(self, placement: Placement | None = None) -> None:
        """Ask the memory, and plan the injection. `placement` replaces the option, for an agent that needs another."""
        earlier, asked = self._split()
        self._asked = list(asked.values())[:1]
        if self.options.enabled:
            self._recall(placement or self.options.placement, earlier, asked)
            self.guard.refresh()
        self.injection = replace(self.injection, revisions=self.guard.revisions)
        self.report_guard_errors()
        if self._paused and self.options.enabled:
            has_changed = self._paused.digest != self.injection.digest
            unsigned = self.start.messages.keys() - self.start.earlier if has_changed else self._paused.unsigned
            self.injection = replace(self.injection, unsigned=sorted(unsigned))

    def report_guard_errors(self) -> None:
        if self.guard.errors and self.options.fail_on_recall_error:
            raise MemoryRecallError(f"The thread could not be checked against the memory. {self.guard.errors[0]}")
        self.report_errors(self.guard.errors)

    def _recall(self, placement: Placement, earlier: Keyed, asked: Keyed) -> None:
        has_work_on_question = len(earlier) + len(asked) < len(self.start.messages)
        earlier = revised(earlier, self.guard.revisions)
        question = [self.own_words(message) for message in revised(asked, self.guard.revisions).values()]
        trimmed: list[BaseMessage] = []
        arguments = self.options.for_recall()
        if self.options.trim_thread:
            earlier, trimmed, arguments["max_context_tokens"] = trim(earlier, self.options)
        if not question and not earlier and placement != "none":
            placement = "inline"  # With no message of the user's, a replayed window would end on the model's own turn.
        if placement == "inline":
            arguments["placement"] = placement
        request = RecallRequest(
            new_messages=len(question),
            continues=has_work_on_question and not self.start.resumes,
            has_trimmed=bool(trimmed),
            branch=self.opening.branch,
            moment=self._paused.moment if self._paused else None,
        )
        with RECALL.asking(request) as receipts:
            query = "\n".join(map(text_of, question))
            recalled = self._ask(query, messages=[*earlier.values(), *question], **arguments)
        if receipts := sorted(receipts, key=lambda receipt: receipt.session_id != self.ids.session_id):
            self.opening = Opening(receipts[0].turn_id or self.opening.turn_id, receipts[0].branch, receipts)

        # An overridden `recall` may not heed `messages`, and knows nothing of dates.
        history = [message for message in recalled.history if message.id not in earlier]
        dates = recalled._dates or dates_of(Clock(self.options.zone).now())
        self.recalled = replace(recalled, history=history, _dates=dates, _placement=placement)
        older = {message_id for receipt in receipts for message_id in receipt.older}
        self.injection = replace(Injection.plan(self.recalled, placement, earlier, older), trimmed=trimmed)
        self._fill_report(counts_tokens=placement != "none" or self.options.placement == "none")

    def check_late_results(self, messages: Keyed) -> None:
        """On a resume: what a paused step's finished calls had written joins the messages only when that step ends."""
        if self.start.resumes and not self._has_checked_late_results:
            self._has_checked_late_results = True
            late = {key: message for key, message in messages.items() if key not in self.start.messages}
            revisions = self.injection.revisions | self.guard.revise_searches(late)
            self.injection = replace(self.injection, revisions=revisions)

    def take_revisions(self) -> Revisions:
        """For a front end that makes them in the agent's state, so that the model's view need not."""
        revisions, self.injection = self.injection.revisions, replace(self.injection, revisions={})
        return revisions

    def _split(self) -> tuple[Keyed, Keyed]:
        """The messages before the question, and the question. What follows it is the turn's own work."""
        messages = self.start.messages
        question = self.messages.question or latest_request(messages)
        earlier: Keyed = {}
        for key, message in messages.items():
            if key in question or (question and self.start.resumes and key not in self.start.earlier):
                break
            earlier[key] = message
        return earlier, question

    def _ask(self, query: str, **arguments: Any) -> Recall:
        try:
            recalled = self.memory.recall(query, session_id=self.ids.session_id, user_id=self.ids.user_id, **arguments)
        except (SessionOwnerError, EmbedderMismatchError):
            raise
        except Exception as error:  # A user's backend or service can raise anything.
            if self.options.fail_on_recall_error:
                raise MemoryRecallError(f"Recall failed. {describe(error)}") from error
            logger.warning("Recall failed, so this turn runs without memory. %s", with_frames(error))
            return Recall(errors=[describe(error)])
        if failures(recalled.errors) and self.options.fail_on_recall_error:
            raise MemoryRecallError(f"Recall was incomplete. {' '.join(recalled.errors)}")
        return recalled

    def _fill_report(self, *, counts_tokens: bool) -> None:
        recalled = self.recalled
        self.report["history"] = [message.id for message in recalled.history]
        self.report["relevant"] = [
            {"id": hit.message.id, "similarity": round(float(hit.similarity), 4)} for hit in recalled.relevant
        ]
        if self.options.profile:
            self.report["profile"] = list(dict.fromkeys(hit.message.id for hit in recalled.profile))
        if self.options.remember_tools or recalled.actions:
            self.report["actions"] = [hit.message.id for hit in recalled.actions]
        if self.options.shared:
            self.report["shared"] = [item.key if isinstance(item, Pin) else item.message.id for item in recalled.shared]
        self.report["tokens"] = recalled.tokens if counts_tokens else 0
        self.report["errors"] = list(recalled.errors)

    def marker(self) -> Marker | None:
        """What a checkpoint must keep for this turn to be resumed, or followed. None without a thread."""
        if self._first_marker is None or self.opening.branch is None:
            return None
        marker = replace(self._first_marker, branch=self.opening.branch, seen=self.guard.seen)
        if not self.recalled._dates:  # It has not recalled.
            return marker
        moments = [receipt.moment for receipt in self.opening.receipts]
        if moments:
            pins = [pin for moment in moments for pin in moment.pins]
            marker = replace(marker, moment=Moment(moments[0].at, max(moment.last_seq for moment in moments), pins))
        return replace(marker, digest=self.injection.digest, unsigned=list(self.injection.unsigned))

    def find_question(self, items: Sequence[Any]) -> int | None:
        return position_of([*list(self.messages.question.values())[:1], *self._asked], items)

    def prompt(self, messages: Sequence[BaseMessage], injection: Injection | None = None) -> list[Any]:
        """The agent's messages as the model is to get them."""
        injection = injection or self.injection
        own = injection.revise(messages)
        return [shown.item for shown in injection.apply(own, self.find_question(own))]

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the turn that `current_recall` and the memory tools see."""
        token = _running.set(self if self.options.enabled else running_turn())
        try:
            with watching(self._watcher) if self._watcher else nullcontext():
                yield
        finally:
            with suppress(ValueError):  # An abandoned async generator is closed in another context.
                _running.reset(token)


def _marker_at_start(admission: Admission, start: Start, thread: Thread) -> Marker | None:
    (ids, options), last = admission, thread.marker
    if not thread.id or not thread.keeps_marker:
        return None
    if not options.enabled:
        return replace(last or unbound_marker(ids), ids=ids)
    branch = next_branch(last, follows=start.follows)
    marker = last if last and start.resumes else Marker(ids, branch, [])
    return replace(marker, ids=ids, branch=branch, question=list(start.question), wordings=start.wordings)


def _new_turn_id(admission: Admission, start: Start, thread: Thread, marker: Marker | None) -> str:
    """A turn that keeps actions is stored in parts, so it has the same id when it is resumed."""
    (ids, options), keys = admission, list(filter(has_id, start.question))
    if not options.remember_tools or not (marker or (keys and (thread.id or thread.is_inherited))):
        return uuid4().hex
    place = (marker.branch.root, marker.branch.depth) if marker else thread.id
    return uuid5(NAMESPACE_OID, ascii((ids.session_id, place, keys))).hex


def running_turn() -> RunningTurn | None:
    """The innermost turn that the calling code runs in."""
    return _running.get()


def outer_ids() -> Ids | None:
    turn = running_turn()
    return turn.ids if turn else None


def current_recall() -> Recall:
    """What memory gave the running turn, for any node, tool or prompt in it. Outside a turn it is empty."""
    turn = running_turn()
    return turn.recalled if turn else Recall()
