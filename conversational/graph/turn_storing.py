"""Store a turn: each action as it ends, and then the question and the reply."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from conversational.clock import Clock
from conversational.errors import (
    MemoryStoreError,
    SessionOwnerError,
    StorageError,
    describe,
    with_frames,
)
from conversational.graph.actions import Keeper, Outcome
from conversational.graph.revisions import is_result_of_forgetting
from conversational.graph.turn_messages import has_id
from conversational.graph.turn_state import TurnState
from conversational.inputs import offset_of
from conversational.memory.receipts import STORE, StoreReceipt, StoreRequest
from conversational.memory.storing import REPLY_LEFT_OUT, TURN_LEFT_OUT
from conversational.messages import Action
from conversational.options import Formatter

logger = logging.getLogger("conversational")

# How many of its latest messages are searched for a credential that a turn's reply or actions may repeat.
_MESSAGES_SEEN = 30


class Storer:
    """The half of a turn that writes to the memory. It keeps nothing that has been forgotten since the turn began."""

    def __init__(self, turn: TurnState) -> None:
        self._turn = turn
        # Whether the turn has asked for something to be forgotten, which storing it would say again.
        work = (message for key, message in turn.start.messages.items() if key not in turn.start.earlier)
        self.is_secret = turn.start.resumes and any(map(is_result_of_forgetting, work))
        self.keeper = Keeper(self._formatter_of, self._store_actions)

    def _formatter_of(self, tool: str) -> bool | Formatter:
        """A call is left to an enclosing turn that keeps it in the same session."""
        turn = self._turn
        outer = turn.outer
        if outer and outer.memory is turn.memory and outer.ids.session_id == turn.ids.session_id:
            return not (outer.keeps_actions and outer.options.formatter_of(tool)) and turn.options.formatter_of(tool)
        return turn.options.formatter_of(tool)

    def store(self, *, finished: bool = True) -> None:
        """Commit the question, and the reply if the turn has `finished`."""
        turn = self._turn
        question = [turn.own_words(message) for message in turn.messages.question.values()]
        known_ids = turn.opening.receipts[0].question_ids if turn.opening.receipts else []
        if len(known_ids) == len(question):
            question = [old.model_copy(update={"id": new}) for old, new in zip(question, known_ids, strict=True)]
        reply = turn.messages.reply(turn.options.store_tool_messages) if finished else []
        for receipt in turn.opening.receipts if finished else ():
            receipt.accept_attachments()
        actions, twins = self._actions_at_the_end(reply)
        request = self._store_request(len(actions), [*turn.messages.question, *self._keys_of(reply)], twins)
        is_secret = self.is_secret or turn.messages.has_reply(is_result_of_forgetting)
        receipts: list[StoreReceipt] = []
        try:
            if (actions or question or reply) and turn.options.enabled and turn.options.store and not is_secret:
                with STORE.asking(request) as receipts:
                    self._add([*actions, *question, *reply])
        finally:
            self._conclude(request, receipts)

    def keep(self, outcome: Outcome) -> None:
        """Store a tool call that has just ended, whatever becomes of the turn."""
        if not self.is_secret:
            self.keeper.keep(outcome, self._turn.opening.turn_id)

    def _store_actions(self, actions: list[Action], supersedes: Collection[str]) -> str | None:
        try:
            with STORE.asking(self._store_request(len(actions), [], supersedes)) as receipts:
                turn_id = self._send(actions)
        except Exception as error:  # A user's backend or service can raise anything.
            logger.warning("An action was not stored, and is tried again with its turn. %s", with_frames(error))
            return None
        for receipt in receipts:
            self._turn.guard.note_stored(receipt.session_id, receipt.user_id)
        return turn_id or self._turn.opening.turn_id

    def _actions_at_the_end(self, reply: Sequence[BaseMessage]) -> tuple[list[Action], list[str]]:
        """Those that are still to be stored; and the ids of those whose messages the reply has whole."""
        turn = self._turn
        if not turn.keeps_actions:
            return [], []
        twins = self.keeper.ids_of(reply, turn.opening.turn_id)
        remaining = self.keeper.remaining(turn.messages.replies, turn.opening.turn_id)
        held = turn.guard.held_of([action.id or "" for action in remaining])  # From before a pause.
        return [action for action in remaining if action.id not in (*twins, *held)], twins

    def _keys_of(self, reply: Sequence[BaseMessage]) -> list[str]:
        """An answer that was made from a tool's result stands for that."""
        last = next(reversed(self._turn.messages.reply_keys), "")
        return [message.id or last for message in reply]

    def _store_request(self, actions: int, keys: list[str], supersedes: Collection[str]) -> StoreRequest:
        """For so many actions, and then the messages of these keys. In a thread, an action stands for its question."""
        turn = self._turn
        keys = [next(reversed(turn.messages.question), "")] * actions + keys
        has_thread = turn.thread.id or turn.thread.is_inherited
        thread_ids = [key if has_id(key) else "" for key in keys] if has_thread else []
        turn_id, branch, receipts = turn.opening.turn_id, turn.opening.branch, turn.opening.receipts
        is_private = bool(turn.options.shared) and not turn.ids.user_id
        latest = [*turn.start.messages.values(), *turn.messages.replies][-_MESSAGES_SEEN:]
        return StoreRequest(
            turn_id,
            branch,
            turn.options.metadata,
            thread_ids,
            receipts,
            turn.guard.sight(),
            supersedes,
            is_private,
            offset_of(Clock(turn.options.zone).now()),
            [*latest, *turn.messages.question.values()],
        )

    def _add(self, messages: list[BaseMessage]) -> None:
        turn = self._turn
        try:
            turn_id = self._send(messages)
        except SessionOwnerError:
            raise
        except Exception as error:  # A user's backend or service can raise anything.
            if turn.options.fail_on_store_error:
                raise MemoryStoreError(f"The turn was not stored. {describe(error)}", messages) from error
            logger.warning("The turn was not stored. %s", with_frames(error))
            turn.report["errors"] = [*turn.report["errors"], describe(error)]
            return
        turn.report |= {"stored": True, "turn_id": turn_id}

    def _send(self, messages: Sequence[BaseMessage]) -> str | None:
        """Returns the id that the memory gives the turn."""
        turn = self._turn
        arguments: dict[str, Any] = {"session_id": turn.ids.session_id, "user_id": turn.ids.user_id}
        if turn.options.metadata and "metadata" in inspect.signature(turn.memory.add).parameters:
            arguments["metadata"] = turn.options.metadata
        if turn.guard.is_forgotten:
            raise StorageError(TURN_LEFT_OUT)
        turn_id = getattr(turn.memory.add(list(messages), **arguments), "id", None)
        return None if turn_id is None else str(turn_id)

    def _conclude(self, request: StoreRequest, receipts: Sequence[StoreReceipt]) -> None:
        """The thread keeps a reply that the memory would not. If it may repeat what was erased, it is withdrawn."""
        turn = self._turn
        for receipt in receipts:
            turn.guard.note_stored(receipt.session_id, receipt.user_id)
        if any(receipt.has_left_out_reply for receipt in receipts):
            turn.report_errors([REPLY_LEFT_OUT])
        elif receipts or not turn.guard.has_lost_any(request):
            return
        turn.guard.withdraw([*turn.messages.question, *turn.messages.reply_keys])
