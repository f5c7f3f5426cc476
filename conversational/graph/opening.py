"""Work out what a call is, before the agent sees it: a new turn, or more of one that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, StateSnapshot

from conversational.graph import internals, threads
from conversational.graph.agents import Agent
from conversational.graph.exchange import Keyed, already_said, earlier_than, keyed, latest_request, open_question
from conversational.graph.threads import Marker

MARKER_KEY = "conversational_turn"

GetState = Callable[[RunnableConfig], StateSnapshot]


@dataclass
class Thread:
    """The checkpoint that a call starts from. Without a checkpointer it is empty."""

    channels: Mapping[str, Any] = field(default_factory=dict)
    marker: Marker | None = None
    finished: bool = True
    edited: bool = False
    ancestors: Iterator[StateSnapshot] = field(default_factory=lambda: iter(()))

    @classmethod
    def read(cls, get_state: GetState, config: RunnableConfig) -> Thread:
        snapshot = get_state(config)
        if snapshot.metadata is None:
            return cls()
        if snapshot.tasks:
            # Asked for by its id, a checkpoint comes without the pending writes that new input would discard.
            snapshot = get_state(_at(config, snapshot.config))
        thread = cls(snapshot.values, ancestors=_lineage(get_state, config, snapshot))
        for ancestor in thread.ancestors:
            metadata: Mapping[str, Any] = ancestor.metadata or {}
            thread.edited = thread.edited or metadata.get("source") == "update"
            if MARKER_KEY in metadata or metadata.get("source") not in ("update", "fork"):
                thread.marker = Marker.loads(metadata[MARKER_KEY]) if MARKER_KEY in metadata else None
                thread.finished = not ancestor.tasks
                break
        return thread


def _at(config: RunnableConfig, checkpoint: RunnableConfig) -> RunnableConfig:
    return {"configurable": {**config["configurable"], "checkpoint_id": checkpoint["configurable"]["checkpoint_id"]}}


def _lineage(get_state: GetState, config: RunnableConfig, snapshot: StateSnapshot) -> Iterator[StateSnapshot]:
    """The checkpoint and its ancestors, back to the input of its turn."""
    yield snapshot
    while snapshot.parent_config and (snapshot.metadata or {}).get("source") != "input":
        snapshot = get_state(_at(config, snapshot.parent_config))
        yield snapshot


@dataclass
class Opening:
    input: Any
    # All that the agent will have without memory; the part that is this turn's question; the part that is not its own.
    supplied: Keyed
    question: Keyed
    earlier: list[str]
    # Whether this turn comes after the thread's last one, rather than in its place.
    follows: bool


def new_turn(agent: Agent, input: Any, thread: Thread, config: RunnableConfig) -> Opening:
    def new_id(position: int) -> str:
        if not (internals.is_nested(config) and internals.is_checkpointed(config)):
            return str(uuid4())
        # An enclosing graph resumes by calling again with the same input, which must get the same ids.
        return str(
            uuid5(
                NAMESPACE_OID, ascii((config["configurable"]["checkpoint_ns"], position, agent.asked(input)[position]))
            )
        )

    items, held = agent.prepared(input, new_id), keyed(agent.held(thread.channels))
    incoming = keyed(items)
    question = open_question(incoming)
    if agent.merges and held:
        again = threads.resent(held, incoming, question)
        failed = threads.failed_attempt(held, thread.marker, question) if thread.marker and not thread.finished else []
        held = {key: message for key, message in held.items() if key not in failed}
        items = [item for item in items if item.id not in again]
        closing = (
            threads.closing_results(list(held.values()), items) if not any(key in held for key in question) else []
        )
        items = [*(RemoveMessage(key) for key in failed), *closing, *items]
    if agent.replaces and not agent.is_entrypoint and agent.key == "messages":
        held = {}
    supplied = keyed([*held.values(), *items])
    if agent.is_entrypoint:
        return Opening(agent.with_messages(input, items), supplied, question, already_said(incoming), thread.finished)
    # A message with no id is known by how many like it come before, which the thread may add to.
    question = (
        dict(list(open_question(supplied).items())[-len(question) :])
        if question.keys() - {m.id for m in question.values()}
        else question
    )
    redone = thread.marker is not None and not question.keys().isdisjoint(thread.marker.question) and agent.merges
    return Opening(
        agent.with_messages(input, items), supplied, question, already_said(supplied), thread.finished and not redone
    )


def resumed_turn(agent: Agent, input: Command[Any] | None, thread: Thread) -> Opening:
    update = agent.asked(input.update) if input is not None and isinstance(input.update, dict) else []
    supplied = keyed([*agent.pending(thread.channels), *update])
    asked = thread.marker.question if thread.marker else []
    if thread.finished:
        # Only `update_state` or the command can have put a question here.
        question = open_question(supplied) if thread.edited or update else {}
        return Opening(input, supplied, question, already_said(supplied), question.keys().isdisjoint(asked))
    question = {key: supplied[key] for key in asked if key in supplied}
    if thread.edited or not thread.marker:
        latest = latest_request(supplied)
        question = latest if not question or latest.keys() >= question.keys() else question
    if not question and asked:
        # Summarised away, or rewritten by the agent. An earlier checkpoint of the turn has it.
        for ancestor in thread.ancestors:
            then = keyed(agent.pending(ancestor.values))
            if question := {key: then[key] for key in asked if key in then}:
                break
    return Opening(input, supplied, question, earlier_than(question, supplied), follows=False)
