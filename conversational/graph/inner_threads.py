"""Keep the threads of graphs inside an agent in step with the memory. docs/production.md says what they lose."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple

from conversational.graph.injection import RECALLED, with_revisions, without_recalled
from conversational.graph.revisions import Revisions, last_turn, revised, with_chain_broken
from conversational.graph.saved_lists import Place, message_lists, read_saved, with_lists, with_waiting_lists
from conversational.graph.start import dump_fields, load_fields, thread_id_of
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
        if not self._is_inner(saved.config["configurable"]):
            return with_waiting_lists(saved, self._with_searches_revised)
        metadata: Mapping[str, Any] = saved.metadata
        old = Stamp(*load_fields(metadata[self._key])) if self._key in metadata else Stamp()
        new = self._new_stamp()
        namespace = saved.config["configurable"]["checkpoint_ns"]
        # An enclosing graph resumes a wrap by calling it again, which then knows only that the step is the same.
        is_same_step = metadata.get("parents") == config.get("configurable", {}).get("checkpoint_map")
        goes_on = is_same_step or (old.turn == new.turn and (self._turn.start.resumes or namespace in self._stamps))
        reviser = _Reviser(self._turn, old, goes_on=goes_on)

        lists = reviser.revised_lists(message_lists(saved, saver, loop))
        if goes_on:
            saved = with_waiting_lists(saved, reviser.revised_waiting_list)
        self._turn.report_guard_errors()
        # What this turn has saved there may be from before the erasure, so the next turn follows that again.
        has_followed = self._turn.guard.is_current and not (goes_on and reviser.is_behind)
        marks = new.marks if has_followed else old.marks
        recall = old.recall if goes_on else new.recall
        self._stamps.setdefault(namespace, Stamp(new.turn, recall, marks, reviser.ends))
        if not lists:
            return saved
        version = saver.get_next_version(max(saved.checkpoint["channel_versions"].values()), None)
        self._unsaved.setdefault(namespace, {}).update({place[0]: version for place in lists})
        return with_lists(saved, lists, version)

    def _new_stamp(self) -> Stamp:
        turn = self._turn
        marks = sorted(turn.guard.marks) if turn.guard.is_current else []
        return Stamp(digest(*turn.start.question), turn.injection.digest, marks)

    def _with_searches_revised(self, items: list[Any]) -> list[Any]:
        return with_revisions(items, self._turn.guard.revise_searches(keyed(map(read_saved, items))), read_saved)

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
        return {**metadata, self._key: dump_fields(self._stamps[namespace])}, {**new_versions, **dict(unsaved)}


class _Reviser:
    """Revises one checkpoint, which has this `stamp`. Its graph `goes_on` if the running turn itself has saved it."""

    def __init__(self, turn: RunningTurn, stamp: Stamp, *, goes_on: bool) -> None:
        self._turn, self._stamp, self._goes_on = turn, stamp, goes_on
        self.is_behind = not turn.guard.marks.issubset(stamp.marks)
        # For the next stamp; and the keys of all the messages that the state still has.
        self.ends: dict[str, str] = {}
        self._kept: set[str] = set()

    def revised_lists(self, lists: Mapping[Place, list[Any]]) -> dict[Place, list[Any]]:
        """Those that change."""
        changed = {}
        for place, items in lists.items():
            messages = keyed(map(read_saved, items))
            recent = self._recent(digest(*place), messages)
            revisions = self._revisions(messages, recent)
            if revisions:
                changed[place] = with_revisions(items, revisions, read_saved)
            if self._goes_on and any(key.startswith(RECALLED) and not new for key, new in revisions.items()):
                changed[place] = self._with_recalled(changed[place])
            kept = revised(messages, revisions)
            self._kept.update(kept)
            if earlier := [key for key in kept if key not in recent]:
                self.ends[digest(*place)] = digest(earlier[-1])
        return changed

    def revised_waiting_list(self, items: list[Any]) -> list[Any]:
        """It may be a copy of a list of the state, with more at its end. Call `revised_lists` first."""
        messages = keyed(map(read_saved, items))
        recent = [key for key in messages if key in self._kept] + list(last_turn(messages))
        return with_revisions(items, self._revisions(messages, recent), read_saved)

    def _recent(self, place: str, messages: Keyed) -> list[str]:
        """The keys that the running turn has added to a list. Where that cannot be told, those of its last turn."""
        keys, ends = list(messages), self._stamp.ends
        if not self._goes_on:
            return []
        if self._stamp.turn and place not in ends:
            return keys
        digests = list(map(digest, keys))
        return keys[digests.index(ends[place]) + 1 :] if ends.get(place) in digests else list(last_turn(messages))

    def _revisions(self, messages: Keyed, recent: Collection[str]) -> Revisions:
        injection = self._turn.injection
        revisions: Revisions = {}
        if not self._goes_on:
            revisions = without_recalled(messages, "")
        elif self._stamp.recall != injection.digest and not injection.is_all_in(messages):
            revisions = without_recalled(messages, injection.preface)
        revisions |= self._turn.guard.revise_inner(revised(messages, revisions), set(recent), is_behind=self.is_behind)
        if revisions:  # Thinking is signed together with all that precedes it.
            for key, message in revised(messages, revisions).items():
                if (plain := without_signed_thinking(message)) is not message:
                    revisions[key] = plain
        return with_chain_broken(messages, revisions)

    def _with_recalled(self, items: list[Any]) -> list[Any]:
        """A graph that resumes is not given its input again, so it gets here what the turn has now recalled."""
        injection = replace(self._turn.injection, preface="", trimmed=[])
        return [shown.item for shown in injection.apply(items, self._turn.find_question(items))]
