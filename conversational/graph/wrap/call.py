"""One call of a wrapped graph: it starts the turn, is the hooks of the agent's run, and ends the turn."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import START
from langgraph.errors import ParentCommand
from langgraph.types import Command

from conversational.errors import InvalidInputError
from conversational.graph.ids import Ids, resolve_ids
from conversational.graph.injection import Injection, position_of
from conversational.graph.start import Start, Thread, resume_turn, start_turn
from conversational.graph.state import fields_of
from conversational.graph.turn import RunningTurn, blank_report, outer_ids
from conversational.graph.turn_messages import already_said, keyed, latest_request, open_question
from conversational.graph.wrap import langgraph_private as private
from conversational.graph.wrap.adapters import Adapter
from conversational.graph.wrap.checkpoint import MARKER_KEY, OPTIONS_KEY, Checkpoint, GetState
from conversational.graph.wrap.guards import redactor
from conversational.graph.wrap.langgraph_private import Graph, NodeInfo
from conversational.graph.wrap.overlay import Overlay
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
        self._get_state: GetState | None = None
        self._node_config: RunnableConfig | None = None
        self._channels: Mapping[str, Any] = {}

    def recall(self, get_state: GetState) -> dict[str, Any]:
        """Returns the report so far, for the trace. Any refusal comes before the checkpointer has seen the input."""
        started, given = time.perf_counter(), self._input
        self._input = self._adapter.without_ids(given)
        if not self._options.enabled:
            return blank_report()
        checkpoint = self._read_checkpoint(given, get_state)
        resuming = given is None or isinstance(given, Command)
        for_call = self._config["configurable"].get("memory_options")
        inherited = checkpoint.options if resuming or self._goes_on(checkpoint) else None
        options = self._options.narrowed(inherited).narrowed(for_call)
        if changed := options.changes_from(self._options):
            self._configurable[OPTIONS_KEY] = json.dumps(changed)
        if not options.enabled:
            self._leave_memory_out(checkpoint)
            return blank_report()

        ids = self._resolve_ids(given, checkpoint)
        self._adapter.check_call(self._config)
        thread = Thread(keyed(self._adapter.held(checkpoint.channels)), checkpoint.marker, checkpoint.finished)
        start = self._resume(thread, checkpoint) if resuming else self._start(thread)
        self._turn = turn = RunningTurn(
            self._memory, options, ids, start, thread if self._get_state else None, replaces=self._adapter.replaces
        )
        turn.recall(self._adapter.placement(options.placement))
        if self._get_state:
            self._configurable[MARKER_KEY] = turn.marker().dumps()
        self._lay_over(turn.injection, start, turn.find_question)
        if turn.recalled.history or turn.recalled.relevant or turn.recalled.pinned or turn.recalled.profile:
            # A node's cache key does not cover memory, so a cached answer could be another user's.
            self.graph = private.altered(self.graph, cache=None)
        return {**turn.report, "milliseconds": round(1000 * (time.perf_counter() - started), 1)}

    def _goes_on(self, checkpoint: Checkpoint) -> bool:
        """Whether the input, such as a tool's result, brings no question of its own to an unfinished turn."""
        return not checkpoint.finished and not open_question(keyed(self._adapter.asked(self._input)))

    def _read_checkpoint(self, given: Any, get_state: GetState) -> Checkpoint:
        if not private.keeps_thread(self.graph, self._config):
            return Checkpoint()
        if self._config["configurable"].get("thread_id") is None:
            self._resolve_ids(given, Checkpoint())
            raise InvalidInputError(
                "This agent has a checkpointer, so pass config={'configurable': {'thread_id': ...}}."
            )
        self._get_state = get_state
        return Checkpoint.read(get_state, self._config)

    def _resolve_ids(self, given: Any, checkpoint: Checkpoint) -> Ids:
        resuming = given is None or isinstance(given, Command)
        if isinstance(given, Command) and checkpoint.finished and (given.update or given.goto):
            resuming = False  # It begins a new turn, so the last turn's user does not vouch for it.
        return resolve_ids(
            given.update if isinstance(given, Command) else given,
            self._config["configurable"],
            self._options.trusted_callers,
            thread=checkpoint.marker.ids if checkpoint.marker else None,
            resuming=resuming,
            outer=outer_ids(),
            context=self._arguments.get("context"),
        )

    def _start(self, thread: Thread) -> Start:
        """A call with new input, which is rewritten to have ids, and to mend the thread."""
        adapter = self._adapter
        items = adapter.prepared(self._input, self._new_id, has_thread=bool(thread.messages))
        if not adapter.keeps_messages:
            thread = Thread({}, thread.marker, thread.finished)
        start = start_turn(thread, items, can_mend=adapter.merges)
        if adapter.is_entrypoint:  # Its output may hold the new messages alone.
            start.question = start_turn(Thread(), items).question
            start.earlier = already_said(keyed(items))
        if adapter.merges:
            removals = [RemoveMessage(key) for key in start.removed if key in thread.messages]
            items = [*removals, *start.added, *(item for item in items if item.id not in start.removed)]
        self._input = adapter.with_messages(self._input, items)
        return start

    def _new_id(self, position: int) -> str:
        if not (private.is_nested(self._config) and private.checkpointer_of(self.graph, self._config)):
            return str(uuid4())
        # An enclosing graph resumes by calling again with the same input, which must get the same ids.
        namespace, message = self._config["configurable"]["checkpoint_ns"], self._adapter.asked(self._input)[position]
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

    def _leave_memory_out(self, checkpoint: Checkpoint) -> None:
        """Memory is off for this call alone. The thread keeps its owner, and its earlier thinking must still go."""
        if checkpoint.marker:
            self._configurable[MARKER_KEY] = checkpoint.marker.dumps()
        start = Start(keyed(self._adapter.held(checkpoint.channels)), {}, [])
        self._lay_over(Injection(), start, _find_latest_request)

    def _lay_over(self, injection: Injection, start: Start, find_question: Any) -> None:
        asked = "".join(map(text_of, latest_request(start.messages).values()))
        self._find_question = find_question
        self._overlay = Overlay(injection, self._adapter.key, find_question, asked, self._adapter.text_key)
        has_thinking = any(without_signed_thinking(message) is not message for message in start.messages.values())
        self._changes_state = injection.adds_text or bool(injection.trimmed) or has_thinking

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
        return self._overlay.show(state, was_sent=private.was_sent(config), create=create)

    def after_node(self, node: NodeInfo, update: Any) -> Any:
        if not self._overlay or not self._changes_state or not node.sees_memory:
            return update
        return self._overlay.hide(update) if node.is_edge else self._overlay.lift(update, node.replacing)

    def before_model(self, request: Any, middleware: Sequence[object]) -> Any:
        if not self._overlay or not self._changes_state:
            return request
        injection = self._overlay.injection
        if redact := redactor(middleware):
            injection = injection.redacted(redact)
        view = injection.apply(request.messages, self._find_question(request.messages))
        return request.override(messages=[shown.item for shown in view])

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
            self._turn.store()
        return self._turn.report

    def abandon(self) -> None:
        """The call was cancelled, or its stream was closed."""
        if self._turn and self._turn.options.store_unfinished and not self._turn.report["stored"]:
            self._observe(final=False)
            self._turn.store(finished=False)

    def _has_nothing_left(self) -> bool:
        """Whether the run that just stopped did so at a breakpoint after its last step."""
        if self._get_state is None:
            return False
        latest = {key: value for key, value in self._config["configurable"].items() if key != "checkpoint_id"}
        return not self._get_state({"configurable": latest}).tasks


def _find_latest_request(items: Sequence[Any]) -> int | None:
    return position_of(list(latest_request(keyed(items)).values())[:1], items)
