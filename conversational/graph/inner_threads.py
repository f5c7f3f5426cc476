"""Keep the threads of graphs inside an agent in step with the memory. docs/production.md says what they lose."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple

from conversational.graph.injection import RECALLED, peek, with_revisions, without_recalled
from conversational.graph.revisions import Revisions, revised, turns_of, with_chain_broken
from conversational.graph.saved_lists import message_lists, with_lists, with_pending_messages
from conversational.graph.start import thread_id_of
from conversational.graph.turn import RunningTurn
from conversational.graph.turn_messages import Keyed, keyed
from conversational.memory.ledger import digest
from conversational.recall.replay import without_signed_thinking


class Stamp(NamedTuple):
    """Kept in the metadata of an inner graph's checkpoints. It holds no text."""

    # Digests of the keys of the question of the agent's turn that saved it, and of what that turn recalled.
    turn: str = ""
    recall: str = ""
    # The marks of the erasures that the thread has followed.
    marks: Sequence[str] = ()
    # By the digest of a list's place, that of the key of its last message from before that turn, if it has one.
    ends: Mapping[str, str] = {}


def depth_of(configurable: Mapping[str, Any]) -> int:
    """How many nodes a config's namespace lies within. A number there only counts one node's calls."""
    return sum(not part.isdigit() for part in (configurable.get("checkpoint_ns") or "").split("|") if part)


class InnerThreads:
    """One turn's dealings with every namespace of its thread that lies deeper than the agent's own, at `depth`."""

    def __init__(self, turn: RunningTurn, thread_id: str | None, depth: int) -> None:
        self._turn, self._thread_id, self._depth = turn, thread_id, depth
        self._key = f"conversational_inner_{depth}"  # Wraps may be nested, and each has its own stamp.
        # By namespace: the stamp to save; and the versions of revised values, which LangGraph saves only once written.
        self._stamps: dict[str, Stamp] = {}
        self._unsaved: dict[str, dict[str, Any]] = {}

    def concerns(self, saved: CheckpointTuple) -> bool:
        """Whether to pass it to `loaded`. Of the agent's own, only what a paused step has written needs that."""
        configurable = saved.config["configurable"]
        is_paused = self._turn.start.resumes and bool(saved.pending_writes)
        return self._is_inner(configurable) or (is_paused and thread_id_of(configurable) == self._thread_id)

    def _is_inner(self, configurable: Mapping[str, Any]) -> bool:
        return depth_of(configurable) > self._depth and thread_id_of(configurable) == self._thread_id

    def loaded(
        self,
        saved: CheckpointTuple,
        config: RunnableConfig,
        saver: BaseCheckpointSaver[Any],
        loop: asyncio.AbstractEventLoop | None,
    ) -> CheckpointTuple:
        """The checkpoint as its graph is to have it. With a `loop`, call this from another thread."""
        saved = with_pending_messages(saved, self._with_searches_revised)
        if not self._is_inner(saved.config["configurable"]):
            return saved
        metadata: Mapping[str, Any] = saved.metadata
        old, new = Stamp(*json.loads(metadata.get(self._key, "[]"))), self._new_stamp()
        namespace, configurable = saved.config["configurable"]["checkpoint_ns"], config.get("configurable", {})
        # An enclosing graph resumes a wrap by calling it again, which then knows only that the step is the same.
        is_same_step = metadata.get("parents") == configurable.get("checkpoint_map")
        goes_on = is_same_step or (old.turn == new.turn and (self._turn.start.resumes or namespace in self._stamps))
        is_behind = not self._turn.guard.marks.issubset(old.marks)

        lists, ends = {}, {}
        for place, items in message_lists(saved, saver, loop).items():
            messages = keyed(map(peek, items))
            recent = _since(old, digest(*place), messages) if goes_on else {}
            has_old_recall = not goes_on or old.recall != new.recall
            if revisions := self._revisions(messages, recent, has_old_recall=has_old_recall, is_behind=is_behind):
                lists[place] = with_revisions(items, revisions)
                if any(key.startswith(RECALLED) for key in revisions) and goes_on:
                    lists[place] = self._with_recalled(lists[place])
            earlier = [key for key in revised(messages, revisions) if key not in recent]
            if earlier:
                ends[digest(*place)] = digest(earlier[-1])
        # What this turn has saved there may be from before the erasure, so the next turn follows that again.
        marks = old.marks if not new.marks or (goes_on and is_behind) else new.marks
        self._stamps.setdefault(namespace, new._replace(marks=marks, ends=ends))
        if not lists:
            return saved
        version = saver.get_next_version(max(saved.checkpoint["channel_versions"].values()), None)
        self._unsaved.setdefault(namespace, {}).update({place[0]: version for place in lists})
        return with_lists(saved, lists, version)

    def _new_stamp(self) -> Stamp:
        turn = self._turn
        marks = sorted(turn.guard.marks) if turn.guard.is_current else []
        return Stamp(digest(*turn.start.question), turn.injection.digest, marks)

    def _revisions(self, messages: Keyed, recent: Keyed, *, has_old_recall: bool, is_behind: bool) -> Revisions:
        """`recent` are the messages that this turn has saved."""
        preface = self._turn.injection.preface if recent else ""
        revisions = without_recalled(messages, preface) if has_old_recall else {}
        revisions |= self._turn.guard.revise_inner(revised(messages, revisions), recent, is_behind=is_behind)
        if revisions:  # Thinking is signed together with all that precedes it.
            for key, message in revised(messages, revisions).items():
                if (plain := without_signed_thinking(message)) is not message:
                    revisions[key] = plain
        return with_chain_broken(messages, revisions)

    def _with_recalled(self, items: list[Any]) -> list[Any]:
        """A graph that resumes is not given its input again, so it gets here what the turn has now recalled."""
        injection = replace(self._turn.injection, preface="", trimmed=[])
        return [shown.item for shown in injection.apply(items, self._turn.find_question(items))]

    def _with_searches_revised(self, items: list[Any]) -> list[Any]:
        return with_revisions(items, self._turn.guard.revise_searches(keyed(map(peek, items))))

    def saving(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any
    ) -> tuple[Any, Any]:
        """The metadata and the new versions with which to save a checkpoint."""
        if not self._is_inner(config["configurable"]):
            return metadata, new_versions
        namespace = config["configurable"]["checkpoint_ns"]
        if namespace not in self._stamps:
            self._stamps[namespace] = self._new_stamp()
        unsaved = self._unsaved.get(namespace, {}).items() & checkpoint["channel_versions"].items()
        return {**metadata, self._key: json.dumps(self._stamps[namespace])}, {**new_versions, **dict(unsaved)}


def _since(stamp: Stamp, place: str, messages: Keyed) -> Keyed:
    """The messages that the stamp's turn has added to a list. Where that cannot be told, those of its last turn."""
    digests = list(map(digest, messages))
    if stamp.turn and place not in stamp.ends:
        return messages
    if stamp.ends.get(place) in digests:
        return dict(list(messages.items())[digests.index(stamp.ends[place]) + 1 :])
    return next(reversed(list(turns_of(messages))), {})
