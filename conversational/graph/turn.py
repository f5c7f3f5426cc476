"""One turn, for every front end: recall, what the model is shown, and store. docs/architecture.md follows it."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain_core.messages import BaseMessage

from conversational.backends import Location
from conversational.clock import Clock
from conversational.concurrency import off_loop
from conversational.errors import (
    EmbedderMismatchError,
    MemoryRecallError,
    MemoryStoreError,
    SessionOwnerError,
    StorageError,
    describe,
    failures,
    with_frames,
)
from conversational.graph.actions import Keeper, Outcome
from conversational.graph.admission import Admission
from conversational.graph.guard import ThreadGuard
from conversational.graph.ids import Ids
from conversational.graph.injection import Injection, position_of, without_preface
from conversational.graph.revisions import Revisions, is_result_of_forgetting, revised
from conversational.graph.start import Marker, Start, Thread, next_branch, unbound_marker
from conversational.graph.turn_messages import Keyed, TurnMessages, digest_of_words, has_id, latest_request
from conversational.graph.watching import ToolWatcher, watching
from conversational.inputs import offset_of
from conversational.memory.memory import Memory
from conversational.memory.receipts import (
    RECALL,
    STORE,
    Moment,
    RecallReceipt,
    RecallRequest,
    StoreReceipt,
    StoreRequest,
)
from conversational.memory.storing import REPLY_LEFT_OUT, TURN_LEFT_OUT
from conversational.memory.vector_memory import VectorMemory
from conversational.messages import Action, text_of
from conversational.options import Formatter, Options, Placement
from conversational.recall.branches import Branch
from conversational.recall.prompt import dates_of
from conversational.recall.trimming import trim
from conversational.records import Pin, Recall

logger = logging.getLogger("conversational")

# How many of its latest messages are searched for a credential that a turn's reply or actions may repeat.
_MESSAGES_SEEN = 30

_running: ContextVar[RunningTurn | None] = ContextVar("conversational_turn", default=None)


def as_memory(memory: Memory | Location, options: Options) -> Memory:
    opened = memory if isinstance(memory, Memory) else VectorMemory(memory)
    if options.enabled:
        off_loop(opened._check)
    return opened


def blank_report() -> dict[str, Any]:
    return {"turn_id": None, "stored": False, "history": [], "relevant": [], "tokens": 0, "errors": []}


@dataclass(frozen=True)
class Opening:
    """What storing a turn needs of its start. The nodes hand it from the first to the second."""

    turn_id: str
    branch: Branch | None = None
    # One for each call that the memory's `recall` made of the built-in one. The first is the turn's own session's.
    receipts: Sequence[RecallReceipt] = ()


class RunningTurn:
    """A turn between its start and its end. A front end makes one, and then calls, in this order:

    1. `check_thread` and `recall`, once each.
    2. `prompt` for each model call, or else it lays `injection` over the state itself.
    3. `messages.observe`, whenever the agent's messages may have changed.
    4. `store`, if the agent finishes.

    With memory off it recalls and stores nothing, and still keeps the thread in step with what has been erased.
    `replaces` says that a node's write replaces the agent's whole list.
    """

    def __init__(
        self, memory: Memory, admission: Admission, start: Start, thread: Thread, *, replaces: bool = False
    ) -> None:
        self.memory, self._start, self._thread = memory, start, thread
        self.ids, self.options = admission
        self.messages = TurnMessages(start.question, start.earlier, replaces=replaces, resumed=start.resumes)
        self._paused = thread.marker if start.resumes else None
        self._first_marker = self._marker_at_start()
        self.opening = Opening(self._new_turn_id(), self._first_marker.branch if self._first_marker else None)
        self.guard = ThreadGuard(memory, self.ids, thread, self.opening.branch.root if self.opening.branch else None)
        self._outer = running_turn()
        self._asked: list[BaseMessage] = []
        self.recalled = Recall()
        self.injection = Injection()
        self.report = blank_report()
        # Whether the turn has asked for something to be forgotten, which storing it would say again.
        work = (message for key, message in start.messages.items() if key not in start.earlier)
        self.is_secret = start.resumes and any(map(is_result_of_forgetting, work))
        self.keeper = Keeper(self._formatter_of, self._store_actions)
        self._watcher = ToolWatcher(lambda parent: self.keep) if self.keeps_actions else None

    def with_outer_turns(self) -> list[RunningTurn]:
        return [self, *(self._outer.with_outer_turns() if self._outer else ())]

    @property
    def keeps_actions(self) -> bool:
        return bool(self.options.remember_tools) and self.options.enabled and self.options.store

    def _formatter_of(self, tool: str) -> bool | Formatter:
        """A call is left to an enclosing turn that keeps it in the same session."""
        outer = self._outer
        if outer and outer.memory is self.memory and outer.ids.session_id == self.ids.session_id:
            return not (outer.keeps_actions and outer.options.formatter_of(tool)) and self.options.formatter_of(tool)
        return self.options.formatter_of(tool)

    def _new_turn_id(self) -> str:
        """A turn that keeps actions is stored in parts, so it has the same id when it is resumed."""
        marker, keys = self._first_marker, list(filter(has_id, self._start.question))
        if not self.options.remember_tools or not (marker or (keys and (self._thread.id or self._thread.is_inherited))):
            return uuid4().hex
        place = (marker.branch.root, marker.branch.depth) if marker else self._thread.id
        return uuid5(NAMESPACE_OID, ascii((self.ids.session_id, place, keys))).hex

    def _marker_at_start(self) -> Marker | None:
        last = self._thread.marker
        if not self._thread.id or not self._thread.keeps_marker:
            return None
        if not self.options.enabled:
            return replace(last or unbound_marker(self.ids), ids=self.ids)
        branch = next_branch(last, follows=self._start.follows)
        marker = self._paused or Marker(self.ids, branch, [])
        return replace(marker, ids=self.ids, branch=branch, question=list(self._start.question), wordings=self.wordings)

    @property
    def wordings(self) -> list[str]:
        return [digest_of_words(message) for message in self._start.question.values()]

    def check_thread(self, *, began_earlier: bool = False) -> None:
        """Find what the thread may no longer show. `began_earlier` says that the turn's marker is in it already."""
        self.guard.open(self._start, *self._split(), began_earlier=began_earlier or self._start.resumes)
        self.injection = Injection(revisions=self.guard.revisions)

    def recall(self, placement: Placement | None = None) -> None:
        """Ask the memory, and plan the injection. `placement` replaces the option, for an agent that needs another."""
        earlier, asked = self._split()
        self._asked = list(asked.values())[:1]
        if self.options.enabled:
            self._recall(placement or self.options.placement, earlier, asked)
            self.guard.refresh()
        self.injection = replace(self.injection, revisions=self.guard.revisions)
        if self.guard.errors and self.options.fail_on_recall_error:
            raise MemoryRecallError(f"The thread could not be checked against the memory. {self.guard.errors[0]}")
        self._report_errors(self.guard.errors)
        if self._paused and self.options.enabled:
            has_changed = self._paused.digest != self.injection.digest
            unsigned = self._start.messages.keys() - self._start.earlier if has_changed else self._paused.unsigned
            self.injection = replace(self.injection, unsigned=sorted(unsigned))

    def _recall(self, placement: Placement, earlier: Keyed, asked: Keyed) -> None:
        has_work_on_question = len(earlier) + len(asked) < len(self._start.messages)
        earlier = revised(earlier, self.guard.revisions)
        question = [self._own_words(message) for message in revised(asked, self.guard.revisions).values()]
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
            continues=has_work_on_question and not self._start.resumes,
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

    def take_revisions(self) -> Revisions:
        """For a front end that makes them in the agent's state, so that the model's view need not."""
        revisions, self.injection = self.injection.revisions, replace(self.injection, revisions={})
        return revisions

    def _split(self) -> tuple[Keyed, Keyed]:
        """The messages before the question, and the question. What follows it is the turn's own work."""
        messages = self._start.messages
        question = self.messages.question or latest_request(messages)
        earlier: Keyed = {}
        for key, message in messages.items():
            if key in question or (question and self._start.resumes and key not in self._start.earlier):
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

    def _report_errors(self, errors: Sequence[str]) -> None:
        self.report["errors"] = self.report["errors"] + [item for item in errors if item not in self.report["errors"]]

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

    def store(self, *, finished: bool = True) -> None:
        """Commit the question, and the reply if the turn has `finished`."""
        question = [self._own_words(message) for message in self.messages.question.values()]
        known_ids = self.opening.receipts[0].question_ids if self.opening.receipts else []
        if len(known_ids) == len(question):
            question = [old.model_copy(update={"id": new}) for old, new in zip(question, known_ids, strict=True)]
        reply = self.messages.reply(self.options.store_tool_messages) if finished else []
        for receipt in self.opening.receipts if finished else ():
            receipt.accept_attachments()
        actions, twins = self._actions_at_the_end(reply)
        request = self._store_request(len(actions), [*self.messages.question, *self._keys_of(reply)], twins)
        is_secret = self.is_secret or self.messages.has_reply(is_result_of_forgetting)
        receipts: list[StoreReceipt] = []
        try:
            if (actions or question or reply) and self.options.enabled and self.options.store and not is_secret:
                with STORE.asking(request) as receipts:
                    self._add([*actions, *question, *reply])
        finally:
            self._conclude(request, receipts)

    def keep(self, outcome: Outcome) -> None:
        """Store a tool call that has just ended, whatever becomes of the turn."""
        if not self.is_secret:
            self.keeper.keep(outcome, self.opening.turn_id)

    def _store_actions(self, actions: list[Action], supersedes: Collection[str]) -> str | None:
        try:
            with STORE.asking(self._store_request(len(actions), [], supersedes)) as receipts:
                turn_id = self._send(actions)
        except Exception as error:  # A user's backend or service can raise anything.
            logger.warning("An action was not stored, and is tried again with its turn. %s", with_frames(error))
            return None
        for receipt in receipts:
            self.guard.note_stored(receipt.session_id, receipt.user_id)
        return turn_id or self.opening.turn_id

    def _actions_at_the_end(self, reply: Sequence[BaseMessage]) -> tuple[list[Action], list[str]]:
        """Those that are still to be stored; and the ids of those whose messages the reply has whole."""
        if not self.keeps_actions:
            return [], []
        twins = self.keeper.ids_of(reply, self.opening.turn_id)
        remaining = self.keeper.remaining(self.messages.replies, self.opening.turn_id)
        held = self.guard.held_of([action.id or "" for action in remaining])  # From before a pause.
        return [action for action in remaining if action.id not in (*twins, *held)], twins

    def _keys_of(self, reply: Sequence[BaseMessage]) -> list[str]:
        """An answer that was made from a tool's result stands for that."""
        last = next(reversed(self.messages.reply_keys), "")
        return [message.id or last for message in reply]

    def _store_request(self, actions: int, keys: list[str], supersedes: Collection[str]) -> StoreRequest:
        """For so many actions, and then the messages of these keys. In a thread, an action stands for its question."""
        keys = [next(reversed(self.messages.question), "")] * actions + keys
        has_thread = self._thread.id or self._thread.is_inherited
        thread_ids = [key if has_id(key) else "" for key in keys] if has_thread else []
        turn_id, branch, receipts = self.opening.turn_id, self.opening.branch, self.opening.receipts
        is_private = bool(self.options.shared) and not self.ids.user_id
        latest = [*self._start.messages.values(), *self.messages.replies][-_MESSAGES_SEEN:]
        return StoreRequest(
            turn_id,
            branch,
            self.options.metadata,
            thread_ids,
            receipts,
            self.guard.sight(),
            supersedes,
            is_private,
            offset_of(Clock(self.options.zone).now()),
            [*latest, *self.messages.question.values()],
        )

    def _add(self, messages: list[BaseMessage]) -> None:
        try:
            turn_id = self._send(messages)
        except SessionOwnerError:
            raise
        except Exception as error:  # A user's backend or service can raise anything.
            if self.options.fail_on_store_error:
                raise MemoryStoreError(f"The turn was not stored. {describe(error)}", messages) from error
            logger.warning("The turn was not stored. %s", with_frames(error))
            self.report["errors"] = [*self.report["errors"], describe(error)]
            return
        self.report |= {"stored": True, "turn_id": turn_id}

    def _send(self, messages: Sequence[BaseMessage]) -> str | None:
        """Returns the id that the memory gives the turn."""
        arguments: dict[str, Any] = {"session_id": self.ids.session_id, "user_id": self.ids.user_id}
        if self.options.metadata and "metadata" in inspect.signature(self.memory.add).parameters:
            arguments["metadata"] = self.options.metadata
        if self.guard.is_forgotten:
            raise StorageError(TURN_LEFT_OUT)
        turn_id = getattr(self.memory.add(list(messages), **arguments), "id", None)
        return None if turn_id is None else str(turn_id)

    def _conclude(self, request: StoreRequest, receipts: Sequence[StoreReceipt]) -> None:
        """The thread keeps a reply that the memory would not. If it may repeat what was erased, it is withdrawn."""
        for receipt in receipts:
            self.guard.note_stored(receipt.session_id, receipt.user_id)
        if any(receipt.has_left_out_reply for receipt in receipts):
            self._report_errors([REPLY_LEFT_OUT])
        elif receipts or not self.guard.has_lost_any(request):
            return
        self.guard.withdraw([*self.messages.question, *self.messages.reply_keys])

    def _own_words(self, message: BaseMessage) -> BaseMessage:
        """An enclosing wrapper may have put its memories in front of the question."""
        return without_preface(message) if self._outer else message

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
