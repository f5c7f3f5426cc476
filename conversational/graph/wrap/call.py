"""One call of a wrapped graph: it starts the turn, is the hooks of the agent's run, and ends the turn."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START
from langgraph.errors import ParentCommand
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from conversational.errors import InvalidInputError
from conversational.graph.admission import admit
from conversational.graph.inner_threads import InnerThreads, depth_of
from conversational.graph.lent_checkpointer import LentCheckpointer, lent
from conversational.graph.revisions import revised
from conversational.graph.start import Start, Thread, resume_turn, start_turn, thread_id_of
from conversational.graph.state import fields_of
from conversational.graph.turn import RunningTurn, outer_ids
from conversational.graph.turn_messages import Keyed, already_said, keyed, latest_request
from conversational.graph.turn_state import blank_report
from conversational.graph.wrap import langgraph_private as private
from conversational.graph.wrap.adapters import Adapter
from conversational.graph.wrap.checkpoint import MARKER_KEY, OPTIONS_KEY, Checkpoint
from conversational.graph.wrap.guards import redactor
from conversational.graph.wrap.langgraph_private import Graph, NodeInfo
from conversational.graph.wrap.overlay import Overlay
from conversational.graph.wrap.own_thread import OwnThread
from conversational.graph.wrap.saver import Saver
from conversational.graph.wrap.stream import Relay
from conversational.memory.memory import Memory
from conversational.messages import text_of
from conversational.options import Options
from conversational.recall.replay import without_signed_thinking


class Call:
    """`MemoryGraph.stream` makes one, and calls `recall`, `agent_arguments` and `finish`, in that order.

    In between it drives `graph`, which is the agent with hooks, and those call the methods of `private.Hooks`.
    `arguments` are the keyword arguments that the caller gave to `stream`.
    """

    def __init__(
        self,
        adapter: Adapter,
        graph: Graph,
        saver: Saver,
        memory: Memory,
        options: Options,
        input: Any,
        config: RunnableConfig,
        arguments: dict[str, Any],
    ) -> None:
        self._adapter, self.graph, self._memory, self._options = adapter, graph, memory, options
        self._input, self._given_config, self._arguments = input, config, arguments
        # What the agent will make of the config: its own, an enclosing graph's and the caller's, merged.
        self._config = private.ensure_config(graph.config, config)
        self._configurable: dict[str, Any] = {private.CALL_KEY: self}
        mode = arguments.get("stream_mode") or ("values" if private.is_nested(config) else graph.stream_mode)
        self.relay = Relay(
            mode, subgraphs=arguments.get("subgraphs", False), version=arguments.get("version", "v1"), hide=self.hide
        )
        self.handoff: ParentCommand | None = None
        self._turn: RunningTurn | None = None
        self._overlay: Overlay | None = None
        self._changes_state = False
        self._saver = saver
        keeps_thread = private.keeps_thread(graph, self._config)
        self._thread_id = thread_id_of(self._config["configurable"]) if keeps_thread else None
        if self._thread_id:  # A run makes it a string, and `get_state` does not.
            self._config["configurable"]["thread_id"] = self._thread_id
        self._own_thread = None
        if self._thread_id and saver.is_present and not private.is_nested(self._config):
            self._own_thread = OwnThread(saver, self._thread_id)
        # The thread's messages before the call, and how the turn begins.
        self._held: Keyed = {}
        self._start = Start({}, {}, [])
        self._node_config: RunnableConfig | None = None
        self._channels: Mapping[str, Any] = {}

    def recall(self) -> dict[str, Any]:
        """Returns the report so far, for the trace. Any refusal comes before the checkpointer has seen the input."""
        started, given = time.perf_counter(), self._input
        has_checkpointer = private.checkpointer_of(self.graph, self._config) is not None
        if not self._options.enabled and not has_checkpointer:
            self._input = self._adapter.without_ids(given)
            return blank_report()
        turn = self._open(
            given, Checkpoint.read(self._saver.get_state, self._config) if self._thread_id else Checkpoint()
        )
        if self._own_thread and turn.guard.is_deleted and self._own_thread.delete():
            turn = self._open(given, Checkpoint())
        self._turn = turn
        turn.recall(self._adapter.placement(turn.options.placement))
        self._rewrite_input(turn)

        if changed := turn.options.changes_from(self._options):
            self._configurable[OPTIONS_KEY] = json.dumps(changed)
        if marker := turn.marker():
            self._configurable[MARKER_KEY] = marker.dumps()
        if self._options.enabled or turn.injection.revisions:
            self._lay_over(turn)
        if has_checkpointer:
            self._lend_checkpointer(turn)
        recalled = turn.recalled
        if (
            recalled.tokens
            or recalled.history
            or recalled.relevant
            or recalled.pinned
            or recalled.profile
            or turn.injection.revisions
        ):
            # A node's cache key does not cover memory, so a cached answer could be another user's.
            self.graph = private.altered(self.graph, cache=None)
        return {**turn.report, "milliseconds": round(1000 * (time.perf_counter() - started), 1)}

    def _open(self, given: Any, checkpoint: Checkpoint) -> RunningTurn:
        adapter, keeps_thread = self._adapter, private.keeps_thread(self.graph, self._config)
        self._input, self._channels = adapter.without_ids(given), {}
        thread = Thread(
            keyed(adapter.held(checkpoint.channels)), checkpoint.marker, checkpoint.finished, checkpoint.options,
            id=self._thread_id, is_surely_saved=True, has_stored_ids=adapter.text_key is None,
            is_inherited=not keeps_thread and private.checkpointer_of(self.graph, self._config) is not None,
        )  # fmt: skip
        is_command = isinstance(given, Command)
        # A command to a finished thread may begin a new turn, for which the last turn's user does not vouch.
        resumes = given is None or (is_command and not (checkpoint.finished and (given.update or given.goto)))
        state = given.update if is_command else given
        admission = admit(
            self._memory, self._options, thread, state, self._config["configurable"],
            incoming=None if resumes else keyed(adapter.asked(state)),
            outer=outer_ids(), context=self._arguments.get("context"),
        )  # fmt: skip
        if keeps_thread and not self._thread_id:
            raise InvalidInputError(
                "This agent has a checkpointer, so pass config={'configurable': {'thread_id': ...}}."
            )

        if given is None or is_command:
            self._start = self._resume(thread, checkpoint)
        elif admission.options.enabled:
            adapter.check_call(self._config)
            self._start = self._start_with_input(thread)
        else:
            self._start = start_turn(thread, adapter.asked(self._input), can_mend=False)
        turn = RunningTurn(self._memory, admission, self._start, thread, replaces=adapter.replaces)
        turn.check_thread()
        self._held = thread.messages
        return turn

    def _start_with_input(self, thread: Thread) -> Start:
        """A call with new input, which is rewritten to have ids, and to mend the thread."""
        adapter = self._adapter
        items = adapter.prepared(self._input, self._new_id, has_thread=bool(thread.messages))
        start = start_turn(
            thread if adapter.keeps_messages else replace(thread, messages={}), items, can_mend=adapter.merges
        )
        if adapter.is_entrypoint:  # Its output may hold the new messages alone.
            start.question = start_turn(Thread(), items).question
            start.earlier = already_said(keyed(items))
        if adapter.merges:
            removals = [RemoveMessage(key) for key in start.removed if key in thread.messages]
            items = [*removals, *start.added, *(item for item in items if item.id not in start.removed)]
        self._input = adapter.with_messages(self._input, items)
        return start

    def _rewrite_input(self, turn: RunningTurn) -> None:
        """Make the revisions in the thread itself, so that a summariser does not read what has been erased either.

        The whole list is written, since the thread may have been deleted, or written by a late turn, since it was read.
        """
        is_resume = self._input is None or isinstance(self._input, Command)
        if not self._thread_id or not self._adapter.clears or (is_resume and self._input and self._input.update):
            return
        if not turn.injection.revisions and (is_resume or self._held or not turn.guard.has_erasures):
            return
        # A replay writes its checkpoint's own input after this, so the model's view is revised as well.
        revisions = turn.injection.revisions if is_resume else turn.take_revisions()
        items = [RemoveMessage(REMOVE_ALL_MESSAGES), *revised(self._start.messages, revisions).values()]
        if is_resume:
            self._input = replace(self._input or Command(), update={self._adapter.key: items})
        else:
            self._input = self._adapter.with_messages(self._input, items)

    def _new_id(self, position: int) -> str:
        if not (private.is_nested(self._config) and private.checkpointer_of(self.graph, self._config)):
            return str(uuid4())
        # An enclosing graph resumes by calling again with the same input, which must get the same ids.
        namespace, message = private.namespace_of(self._config), self._adapter.asked(self._input)[position]
        return str(uuid5(NAMESPACE_OID, ascii((namespace, position, message))))

    def _resume(self, thread: Thread, checkpoint: Checkpoint) -> Start:
        """A call with None or a `Command` for its input."""
        adapter, update = self._adapter, getattr(self._input, "update", None)
        added = adapter.asked(update) if isinstance(update, dict) else []
        thread.messages = keyed([*adapter.pending(checkpoint.channels), *added])
        if not checkpoint.finished:
            self._channels = checkpoint.channels
        earlier = (keyed(adapter.pending(ancestor.values)) for ancestor in checkpoint.ancestors)
        return resume_turn(thread, earlier, edited=checkpoint.edited or (checkpoint.finished and bool(added)))

    def _lend_checkpointer(self, turn: RunningTurn) -> None:
        """The agent passes its checkpointer on to every graph that runs inside it."""
        configurable = self._config["configurable"]
        depth = depth_of(configurable) if private.is_nested(self._config) else 0
        threads = InnerThreads(turn, thread_id_of(configurable), depth)
        self._configurable |= lent(configurable, threads)
        if isinstance(own := self.graph.checkpointer, BaseCheckpointSaver):
            own = self._own_thread.fenced(own, turn) if self._own_thread else own
            self.graph = private.altered(self.graph, checkpointer=LentCheckpointer(own, threads))

    def _lay_over(self, turn: RunningTurn) -> None:
        injection, messages = turn.injection, self._start.messages
        asked = "".join(map(text_of, latest_request(messages).values()))
        self._overlay = Overlay(injection, self._adapter.key, turn.find_question, asked, self._adapter.text_key)
        # With memory off for this call alone, earlier turns' thinking was still signed with it on.
        has_thinking = any(without_signed_thinking(message) is not message for message in messages.values())
        self._changes_state = injection.adds_text or bool(injection.trimmed or injection.revisions) or has_thinking

    def agent_arguments(self, callbacks: Any) -> dict[str, Any]:
        """The arguments of the agent's own `stream`."""
        config: Any = {key: value for key, value in self._given_config.items() if key != "run_id"}
        configurable = {**self._given_config.get("configurable", {}), **self._configurable}
        config |= {"callbacks": callbacks, "run_name": "agent", "configurable": configurable}
        return {**self._arguments, "input": self._input, "config": config, "stream_mode": self.relay.modes}

    def running(self) -> AbstractContextManager[None]:
        return self._turn.entered() if self._turn else nullcontext()

    def before_node(self, node: NodeInfo, state: Any, config: RunnableConfig) -> Any:
        if node.top_level:
            self._node_config = config
            self._observe(final=False)
        key = self._adapter.key
        # A graph with a `history_key` counts on finding a list there.
        create = bool(self._adapter.text_key and key) and not {key, private.ROOT, START}.isdisjoint(node.reads)
        if not self._overlay or not node.sees_memory or not (self._changes_state or create):
            return state
        if self._changes_state and not node.is_edge:
            private.spare_inner_checkpoints(config)
        if self._adapter.is_entrypoint and node.top_level and self._overlay.injection.revisions:
            private.change_previous(config, self._overlay.revise)
        return self._overlay.show(state, was_sent=private.was_sent(config), create=create)

    def after_node(self, node: NodeInfo, update: Any) -> Any:
        if not self._overlay or not self._changes_state or not node.sees_memory:
            return update
        return self._overlay.hide(update) if node.is_edge else self._overlay.lift(update, node.replacing)

    def before_model(self, request: Any, middleware: Sequence[object]) -> Any:
        if not self._turn or not self._overlay or not self._changes_state:
            return request
        injection = self._overlay.injection
        if redact := redactor(middleware):
            injection = injection.redacted(redact)
        return request.override(messages=self._turn.prompt(request.messages, injection))

    def hide(self, value: Any) -> Any:
        return self._overlay.hide(value) if self._overlay and self._changes_state else value

    def _observe(self, *, final: bool) -> None:
        if not self._turn:
            return
        channels = self._channels
        if self._node_config:
            channels = private.read_channels(self._node_config, self._adapter.channels)
        if channels and (messages := self._adapter.progress(channels, final=final)) is not None:
            self._turn.messages.observe(messages)

    @contextmanager
    def until_handoff(self) -> Iterator[None]:
        """A hand-off to an enclosing graph ends the turn. It is raised again once the turn is stored."""
        try:
            yield
        except ParentCommand as handoff:
            self.handoff = handoff

    def finish(self) -> dict[str, Any]:
        """Store the turn, unless it is only paused, and return its report."""
        if not self._turn:
            return blank_report()
        if not self.relay.interrupted or self._has_nothing_left():
            if not self._node_config and (output := self.relay.last_values) is not None:
                # Every node was cached, so none could be watched.
                keys = self.graph.output_channels
                self._channels = {**self._channels, **({keys: output} if isinstance(keys, str) else fields_of(output))}
            self._observe(final=True)
            self._turn.storer.store()
        self.delete_if_forgotten()
        return self._turn.report

    def abandon(self) -> None:
        """The call was cancelled, or its stream was closed."""
        try:
            if self._turn and self._turn.options.store_unfinished and not self._turn.report["stored"]:
                self._observe(final=False)
                self._turn.storer.store(finished=False)
        finally:
            self.delete_if_forgotten()

    def delete_if_forgotten(self) -> None:
        """However the turn ends: if `chat.forget` has deleted its thread meanwhile, nothing of it may remain."""
        if self._turn and self._own_thread:
            self._own_thread.delete_if_forgotten(self._turn)

    def _has_nothing_left(self) -> bool:
        """Whether the run that just stopped did so at a breakpoint after its last step."""
        if not self._thread_id or (self._own_thread and self._own_thread.has_stopped_saving):
            return False
        latest = {key: value for key, value in self._config["configurable"].items() if key != "checkpoint_id"}
        return not self._saver.get_state({"configurable": latest}).tasks
