"""One call of a wrapped agent, from recall to store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import START
from langgraph.types import Command

from conversational.errors import InvalidInputError
from conversational.graph import internals
from conversational.graph.agents import Agent, KeyedAgent
from conversational.graph.exchange import Exchange, keyed
from conversational.graph.internals import RUN_KEY, Graph, Site
from conversational.graph.opening import MARKER_KEY, GetState, Thread, new_turn, resumed_turn
from conversational.graph.overlay import Overlay, without_preface
from conversational.graph.state import fields_of
from conversational.graph.threads import Marker, next_branch
from conversational.graph.turn import ActiveTurn, active_turn, blank_report, resolve_ids
from conversational.memory.memory import Memory
from conversational.options import Options


class Run:
    def __init__(
        self, agent: Agent, graph: Graph, memory: Memory, options: Options, input: Any, config: RunnableConfig
    ) -> None:
        self._agent, self._memory, self._options = agent, memory, options
        self.graph, self.input = graph, input
        # What the agent would make of the config: its own, an enclosing graph's and the caller's, merged.
        self._config = internals.ensure_config(graph.config, config)
        self._outer = active_turn()
        self.configurable: dict[str, Any] = {}
        self.turn: ActiveTurn | None = None
        self._overlay: Overlay | None = None
        self._node_config: RunnableConfig | None = None
        self._get_state: GetState | None = None

    @property
    def report(self) -> dict[str, Any]:
        return self.turn.report if self.turn else blank_report()

    @property
    def reader(self) -> Graph:
        """The agent, with a `get_state` that shows the channels that memory needs."""
        return internals.altered(self.graph, stream_channels=self._agent.channels)

    def recall(self, get_state: GetState) -> None:
        """Any refusal happens here, before the agent or its checkpointer has seen the input."""
        agent, given = self._agent, self.input
        self.input = agent.without_ids(given)
        if not self._options.enabled:
            return
        configurable = self._config["configurable"]
        keeps_thread = internals.keeps_thread(self.graph, self._config)
        if keeps_thread and configurable.get("thread_id") is None:
            resolve_ids(given, configurable, outer=self._outer)
            raise InvalidInputError(
                "This agent has a checkpointer, so pass config={'configurable': {'thread_id': ...}}."
            )
        thread = Thread.read(get_state, self._config) if keeps_thread else Thread()
        resuming = given is None or isinstance(given, Command)
        state = given.update if isinstance(given, Command) else given
        # A command that steers a finished thread begins a new turn, so the last turn's user does not vouch for it.
        steers = isinstance(given, Command) and thread.finished and bool(given.update or given.goto)
        last = thread.marker.ids if thread.marker else None
        ids = resolve_ids(state, configurable, last, resuming=resuming and not steers, outer=self._outer)
        self._get_state = get_state if keeps_thread else None
        opening = resumed_turn(agent, given, thread) if resuming else new_turn(agent, self.input, thread, self._config)
        self.input = opening.input

        branch = next_branch(thread.marker, follows=opening.follows) if keeps_thread else None
        self.turn = ActiveTurn(self._memory, self._options, ids, branch)
        self.configurable = {RUN_KEY: self}
        if branch:
            self.configurable[MARKER_KEY] = Marker(ids, branch, list(opening.question)).dumps()
        self._exchange = Exchange(opening.question, opening.earlier, replaces=agent.replaces, resumed=resuming)
        self._channels: Mapping[str, Any] = thread.channels if resuming and not thread.finished else {}
        question = {key: self._own_words(message) for key, message in opening.question.items()}
        recalled = self.turn.recall(opening.supplied | question, question)

        placement, in_list = self._options.placement, opening.supplied
        if isinstance(agent, KeyedAgent):
            placement = "none" if not agent.key else "exchange" if placement == "user" else placement
            in_list = keyed(list(in_list.values())[:-1])
        self._overlay = Overlay(recalled, placement, agent.key, in_list, anchored=not isinstance(agent, KeyedAgent))
        if recalled.history or recalled.relevant or recalled.pinned or recalled.profile:
            # A node's cache key does not cover memory, so a cached answer could be another user's.
            self.graph = internals.altered(self.graph, cache=None)

    def _own_words(self, message: BaseMessage) -> BaseMessage:
        """An enclosing wrapper may have put its memories in front of the question."""
        return without_preface(message) if self._outer else message

    def enter(self, site: Site, state: Any, config: RunnableConfig) -> Any:
        if site.top_level:
            self._node_config = config
            self._observe(final=False)
        assert self._overlay is not None
        create = isinstance(self._agent, KeyedAgent) and not {self._agent.key, internals.ROOT, START}.isdisjoint(
            site.reads
        )
        if site.has_own_lenses or not (self._overlay or (create and self._agent.key)):
            return state
        if self._overlay and not site.is_edge:
            internals.spare_inner_checkpoints(config)
        return self._overlay.show(state, anywhere=create or not internals.was_sent(config), create=create)

    def leave(self, site: Site, update: Any) -> Any:
        if not self._overlay or site.has_own_lenses:
            return update
        if not site.is_edge:
            self._overlay.learn(update, site.replacing)
        return self._overlay.hide(update)

    def hide(self, chunk: Any) -> Any:
        return self._overlay.hide(chunk) if self._overlay else chunk

    def _observe(self, *, final: bool) -> None:
        channels = self._channels
        if self._node_config:
            channels = internals.read_channels(self._node_config, self._agent.channels)
        if channels and (messages := self._agent.progress(channels, final=final)) is not None:
            self._exchange.observe(messages)

    def has_nothing_left(self) -> bool:
        """Whether the run that just stopped did so at a breakpoint after its last step."""
        if self._get_state is None:
            return False
        latest = {key: value for key, value in self._config["configurable"].items() if key != "checkpoint_id"}
        return not self._get_state({"configurable": latest}).tasks

    def store(self, output: Any) -> None:
        if self.turn:
            if not self._node_config and output is not None:  # Every node was cached, so none could be watched.
                keys = self.graph.output_channels
                self._channels = {**self._channels, **({keys: output} if isinstance(keys, str) else fields_of(output))}
            self._observe(final=True)
            question = [self._own_words(message) for message in self._exchange.question.values()]
            self.turn.store(question, self._exchange.reply(self._options.store_tool_messages))
