"""Keep the threads of graphs inside an agent in step with the memory. docs/production.md says what they lose."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple

from conversational.graph.injection import outdated_in, peek, with_revisions
from conversational.graph.revisions import Revisions, revised, turns_of, with_chain_broken
from conversational.graph.saved_lists import message_lists, with_lists
from conversational.graph.start import thread_id_of
from conversational.graph.turn import RunningTurn, running_turn
from conversational.graph.turn_messages import keyed
from conversational.recall.replay import without_signed_thinking

# The key of an inner checkpoint's metadata that has the marks of the erasures which its thread has followed.
_FOLLOWED = "conversational_followed"


def depth_of(configurable: Mapping[str, Any]) -> int:
    """How many nodes a config's namespace lies within. A number there only counts one node's calls."""
    return sum(not part.isdigit() for part in (configurable.get("checkpoint_ns") or "").split("|") if part)


class InnerThreads:
    """One turn's dealings with every namespace of its thread that lies deeper than the agent's own, at `depth`."""

    def __init__(self, turn: RunningTurn, thread_id: str | None, depth: int) -> None:
        self._turn, self._thread_id, self._depth = turn, thread_id, depth
        # By namespace: the versions of revised lists, which LangGraph would save only if the run wrote to them.
        self._unsaved: dict[str, dict[str, Any]] = {}
        # By namespace: the marks of the erasures that it had followed.
        self._followed: dict[str, set[str]] = {}
        # The namespaces that go on with a turn from before an erasure, and those that this turn has saved to.
        self._behind: set[str] = set()
        self._written: set[str] = set()

    def includes(self, config: RunnableConfig) -> bool:
        configurable = config.get("configurable", {})
        return depth_of(configurable) > self._depth and thread_id_of(configurable) == self._thread_id

    def loaded(
        self,
        saved: CheckpointTuple,
        config: RunnableConfig,
        saver: BaseCheckpointSaver[Any],
        loop: asyncio.AbstractEventLoop | None,
    ) -> CheckpointTuple:
        """The checkpoint as its graph is to have it. With a `loop`, call this from another thread."""
        configurable = config["configurable"]
        namespace = configurable["checkpoint_ns"]
        followed = self._followed[namespace] = _marks_in(saved.metadata)
        is_behind = not self._turn.guard.marks <= followed
        # It goes on with its last turn if that began in the enclosing graph's present step, or is asked for by its id.
        is_same_step = saved.metadata.get("parents") == configurable.get("checkpoint_map")
        resumes = is_same_step or bool(configurable.get("checkpoint_id"))
        if resumes and is_behind:
            self._behind.add(namespace)

        lists = {}
        for key, items in message_lists(saved, saver, loop).items():
            if revisions := self._revisions(items, namespace, resumes=resumes, is_behind=is_behind):
                lists[key] = with_revisions(items, revisions)
        if not lists:
            return saved
        version = saver.get_next_version(max(saved.checkpoint["channel_versions"].values()), None)
        self._unsaved.setdefault(namespace, {}).update(dict.fromkeys(lists, version))
        return with_lists(saved, lists, version)

    def _revisions(self, items: list[Any], namespace: str, *, resumes: bool, is_behind: bool) -> Revisions:
        messages = keyed(map(peek, items))
        revisions: Revisions = {}
        if namespace not in self._written:
            # A graph that resumes is not given the turn's view again. Wraps may be nested, and each adds to that.
            turns = [self._turn, *(running_turn() or self._turn).with_outer_turns()] if resumes else []
            revisions = outdated_in(messages, [turn.injection for turn in turns])
        remaining = revised(messages, revisions)
        running = next(reversed(list(turns_of(remaining))), {}) if resumes else {}
        revisions |= self._turn.guard.revise_inner(remaining, running, is_behind=is_behind)
        for key, message in revised(messages, revisions).items() if revisions else ():
            if (plain := without_signed_thinking(message)) is not message:
                revisions[key] = plain
        return with_chain_broken(messages, revisions)

    def saving(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any
    ) -> tuple[Any, Any]:
        """The metadata and the new versions with which to save a checkpoint."""
        if not self.includes(config):
            return metadata, new_versions
        namespace, guard = config["configurable"]["checkpoint_ns"], self._turn.guard
        self._written.add(namespace)
        is_current = guard.is_current and namespace not in self._behind
        if marks := guard.marks if is_current else guard.marks & self._followed.get(namespace, set()):
            metadata = {**metadata, _FOLLOWED: " ".join(sorted(marks | _marks_in(metadata)))}
        unsaved = self._unsaved.get(namespace, {}).items() & checkpoint["channel_versions"].items()
        return metadata, {**new_versions, **dict(unsaved)}


def _marks_in(metadata: Mapping[str, Any]) -> set[str]:
    return set(metadata.get(_FOLLOWED, "").split())
