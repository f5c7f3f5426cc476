"""What follows from a catalog's arrays, whatever the query: neighbours, sittings, and the items' own worth."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from conversational.clock import SITTING_GAP_SECONDS
from conversational.recall.columns import Mask, Rows, Scores, Table, unit
from conversational.recall.items import LANGUAGES, RESULT, USER, Flag
from conversational.recall.links import requests_of, with_calls_as_their_results

_SAMPLE = 256
# A few passages have no mean to speak of: it is shrunk as if this many neutral ones were among them.
_NEUTRAL_PASSAGES = 4
# A role-play that is not ended is taken to last so many messages.
_PLAY_MESSAGES = 12


class Layout:
    """Arrays by message have one more row at the end, so that -1 can stand for no message.

    `message` has each item's row. A tool call counts as an item of its result, so that the two are one action.
    """

    def __init__(self, messages: Table, items: Table, vectors: NDArray[Any]) -> None:
        self._flags, self.message = items["flags"], items["message"]
        self._having: dict[Flag, Mask] = {}
        self.by_seq = np.argsort(messages["seq"], kind="stable")
        self.first_item = np.append(0, messages["items"].cumsum())
        self.first_term = np.append(0, items["terms"].cumsum())

        # The messages that have items, session by session, and their sittings.
        held = self.by_seq[messages["items"][self.by_seq] > 0]
        self.order = order = held[np.argsort(messages["session"][held], kind="stable")]
        opens = (np.diff(messages["session"][order]) != 0) | (
            np.abs(np.diff(messages["at"][order])) > SITTING_GAP_SECONDS
        )
        self.previous, self.next, self.sitting = np.full((3, len(messages) + 1), -1)
        self.sitting[order] = np.append(True, opens)[: len(order)].cumsum() - 1

        # Actions stand beside the talk. Each has its request before it, and the reply to that after it.
        passages = np.bincount(self.message, self.has(Flag.PASSAGE), len(messages) + 1)
        self.is_action = np.append(
            (messages["role"] >= RESULT) | ((messages["items"] > 0) & (passages[:-1] == 0)), False
        )
        spoken = order[~self.is_action[order]]
        follows = np.diff(messages["session"][spoken]) == 0
        self.previous[spoken[1:]] = np.where(follows, spoken[:-1], -1)
        self.next[spoken[:-1]] = np.where(follows, spoken[1:], -1)
        self.has_actions = len(spoken) < len(order) or bool(self.has(Flag.CALL).any())
        if self.has_actions:
            self.message = with_calls_as_their_results(messages, items, order)
            actions = order[self.is_action[order]]
            self.previous[actions] = requests_of(messages, order, self.sitting)[actions]
            self.next[actions] = self.next[self.previous[actions]]
        # The messages one and two steps away, on either side.
        self.nearby = np.stack([self.previous, self.next, self.previous[self.previous], self.next[self.next]])
        self.opens_a_sitting = self.sitting[self.nearby[2]] != self.sitting

        self.is_passage, self.is_sentence = self.has(Flag.PASSAGE | Flag.CALL), self.has(Flag.SENTENCE)
        self.of_action = self.is_action[self.message]
        self.length = np.bincount(self.message, items["terms"] * self.is_passage, len(messages) + 1).astype(np.float32)
        self.nearby_length = self.length + self.length[self.nearby].sum(axis=0)
        self.sitting_length = np.bincount(self.sitting[order], self.length[order]).astype(np.float32)
        self.passages = np.maximum(passages, 1).astype(np.float32)
        self.by_user, self.is_named = (messages["role"] == USER)[self.message], (messages["name"] != 0)[self.message]
        # The item that opened the role-play that each item is part of, or -1.
        self.played_since = self._role_play()
        # Whether it is a sentence in which the user tells something in earnest; and how likely that is to last.
        self.is_told = self.is_sentence & ~self.has(Flag.POLITE | Flag.ASKS | Flag.SUPPOSE) & (self.played_since < 0)
        self.lasting = self.is_told / (1 + np.exp(-items["lasting"]))
        # A longer passage of the user's is worth what its best sentence is.
        self.lasting_passage = self.best_by_message(self.lasting)[self.message] * ~(self.is_sentence | self.is_named)
        self.always = self.is_told / (1 + np.exp(-items["always"]))
        self.change = self.is_told / (1 + np.exp(-items["change"]))

        counts = np.bincount(messages["language"][messages["role"] == USER], minlength=len(LANGUAGES))
        self.main_language = LANGUAGES[int(counts.argmax())]
        self.languages = [LANGUAGES[number] for number in np.flatnonzero(np.bincount(messages["language"]))]
        self.names = self._names(messages)
        self.forked_sessions = _forked_sessions(messages, self.by_seq)
        self.latest_offset = int(messages["offset"][messages["at"].argmax()]) if len(messages) else 0

        # The vectors of one conversation resemble each other. A sample says how, whatever its size.
        one_in = 1 << max(0, (len(order) // _SAMPLE).bit_length() - 1)
        is_in = is_sampled(messages["wording"], one_in)[self.message] & self.is_passage & (items["vector"] >= 0)
        self.sample = np.flatnonzero(is_in)
        sampled = vectors[items["vector"][self.sample[:: 1 + len(self.sample) // (4 * _SAMPLE)]]]
        self.mean = unit(sampled).sum(axis=0) / np.float32(len(sampled) + _NEUTRAL_PASSAGES)

    def has(self, flags: Flag) -> Mask:
        """Which items have any of these."""
        if flags not in self._having:
            self._having[flags] = self._flags & int(flags) > 0
        return self._having[flags]

    def items_of(self, row: int) -> range:
        return range(self.first_item[row], self.first_item[row + 1])

    def best_by_message(self, values: Scores) -> Scores:
        """The highest of each message's items' values, and at least 0."""
        best = np.zeros(len(self.previous), np.float32)
        np.maximum.at(best, self.message, values.astype(np.float32, copy=False))
        return best

    def _role_play(self) -> Rows:
        since = np.full(len(self.message), -1)
        for opener in np.flatnonzero(self.has(Flag.PLAY)).tolist():
            if since[opener] >= 0 and self.has(Flag.STOP)[opener]:
                continue
            row, item = int(self.message[opener]), opener
            sitting, reach = self.sitting[row], _PLAY_MESSAGES
            while row >= 0 and self.sitting[row] == sitting and reach:
                own = np.arange(item, self.first_item[row + 1])
                stops = own[self.has(Flag.STOP)[own] & (own != opener)]
                since[own[own <= stops[0]] if len(stops) else own] = opener
                row, reach = -1 if len(stops) else int(self.next[row]), reach - 1
                item = self.first_item[row]
        return since

    @staticmethod
    def _names(messages: Table) -> dict[int, tuple[int, bool]]:
        """For the hash of each speaker's name, that of their surname, and whether it has a capital."""
        named = np.flatnonzero(messages["name"])
        if not len(named):
            return {}
        rows = named[np.unique(messages["name"][named], return_index=True)[1]]
        name, surname, capital = (messages[field][rows].tolist() for field in ("name", "surname", "is_capitalised"))
        return dict(zip(name, zip(surname, capital, strict=True), strict=True))


def _forked_sessions(messages: Table, by_seq: Rows) -> set[int]:
    """Those with a thread in which a turn is no deeper than another that was stored before it."""
    rows = by_seq[messages["depth"][by_seq] > 0]
    if not len(rows):
        return set()
    rows = rows[np.lexsort((messages["thread"][rows], messages["session"][rows]))]
    session, thread, depth, turn = (messages[name][rows] for name in ("session", "thread", "depth", "turn"))
    is_back = (np.diff(session) == 0) & (np.diff(thread) == 0) & (np.diff(depth) <= 0) & (np.diff(turn) != 0)
    return set(session[1:][is_back].tolist())


def is_sampled(wordings: NDArray[np.uint64], one_in: int) -> Mask:
    """By their own words, so that any process draws the same. `one_in` is a power of 2."""
    mask: Mask = wordings & np.uint64(one_in - 1) == 0
    return mask
