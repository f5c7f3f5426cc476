"""Spend the token budget: on pins, the latest turn, the best hit, the rest of the window, then the other hits."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from conversational.messages import is_text, text_of
from conversational.recall import prompt
from conversational.recall.tokens import count_tokens, shorten
from conversational.records import Dropped, Hit, Hits, Pin, Recall

OVER_BUDGET = "over the token budget"
_SHORTENED = "shortened to fit the token budget"

_MESSAGE_TOKENS = 4
# What providers charge for an image varies with its size. This is about one screenshot.
_ATTACHMENT_TOKENS = 800
# Less of a text than this is not worth showing.
_LEAST_EXCERPT = 12


def _attachments(message: BaseMessage) -> int:
    if isinstance(message.content, str) or not isinstance(message, HumanMessage):
        return 0
    return sum(not is_text(block) for block in message.content)


def _size(message: BaseMessage, stop_above: float) -> int:
    """The part of a message's cost that an excerpt can reduce."""
    return count_tokens(text_of(message), stop_above) + _ATTACHMENT_TOKENS * _attachments(message)


def _fixed_cost(turn: Sequence[BaseMessage]) -> int:
    cost = _MESSAGE_TOKENS * len(turn)
    for message in turn:
        cost += count_tokens(message.name or "")
        if isinstance(message, AIMessage) and message.tool_calls:
            cost += count_tokens(json.dumps(message.tool_calls, default=str))
    if not isinstance(turn[0], HumanMessage):
        cost += _MESSAGE_TOKENS + count_tokens(prompt.NO_QUESTION)
    if not isinstance(turn[-1], AIMessage):
        cost += _MESSAGE_TOKENS + count_tokens(prompt.NO_REPLY)
    return cost


def _fair_share(budget: float) -> float:
    """No message is cut below this to make room for older ones."""
    return max(budget / 4, _LEAST_EXCERPT)


def least_cost(turn: Sequence[BaseMessage], budget: int) -> int:
    share = _fair_share(budget)
    return _fixed_cost(turn) + sum(int(min(_size(message, share), share)) for message in turn)


def _level(sizes: Sequence[int], room: float) -> float:
    """The highest cap on each size that keeps their sum within `room`."""
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > room:
            return room // (len(sizes) - done)
        room -= size
    return math.inf


def _hit_cost(hit: Hit) -> int:
    return sum(count_tokens(line) + 1 for line in prompt.hit_lines([hit]))


class _Purse:
    def __init__(self, budget: int | None) -> None:
        self.budget = math.inf if budget is None else budget
        self.spent = 0
        self.dropped: list[Dropped] = []
        self._titles: set[str] = set()

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def opening(self, title: str) -> int:
        """What the block's frame and this section's title would add."""
        if title in self._titles:
            return 0
        frame = f"{prompt.OPEN}\n{prompt.PREAMBLE}\n{prompt.CLOSE}\n\n{prompt.ACKNOWLEDGEMENT}"
        return count_tokens(title) + 1 + (0 if self._titles else count_tokens(frame) + 2 * _MESSAGE_TOKENS)

    def _buy_line(self, title: str, cost: int) -> bool:
        cost += self.opening(title)
        if cost > self.left:
            return False
        self.spent += cost
        self._titles.add(title)
        return True

    def pin(self, pin: Pin) -> list[Pin]:
        if self._buy_line(prompt.PINS_TITLE, count_tokens(prompt.pin_line(pin), self.left) + 1):
            return [pin]
        room = int(self.left - self.opening(prompt.PINS_TITLE)) // 2
        short = replace(pin, text=shorten(pin.text, room)) if room >= _LEAST_EXCERPT else None
        if short and self._buy_line(prompt.PINS_TITLE, count_tokens(prompt.pin_line(short)) + 1):
            self.dropped.append(Dropped(pin.key, _SHORTENED, pin.text[:200]))
            return [short]
        self.dropped.append(Dropped(pin.key, OVER_BUDGET, pin.text[:200]))
        return []

    def hit(self, hit: Hit, cost: int, *, shrink: bool) -> list[Hit]:
        if self._buy_line(prompt.HITS_TITLE, cost):
            return [hit]
        if shrink:
            label = _hit_cost(replace(hit, excerpt=" ", partner=None))
            room = int(self.left) - self.opening(prompt.HITS_TITLE) - label
            for tokens in (room, room * 3 // 4) if room >= _LEAST_EXCERPT else ():  # Quoting can add some.
                short = replace(hit, excerpt=shorten(hit.excerpt, tokens), partner=None)
                if self._buy_line(prompt.HITS_TITLE, _hit_cost(short)):
                    self.dropped.append(Dropped(hit.message.id or "", _SHORTENED, hit.excerpt[:200]))
                    return [short]
        self.dropped.append(Dropped(hit.message.id or "", OVER_BUDGET, hit.excerpt[:200]))
        return []

    def turn(self, turn: Sequence[BaseMessage], cap: float, *, shrink: bool) -> list[BaseMessage]:
        sizes = [_size(message, self.budget) for message in turn]
        fixed = _fixed_cost(turn)
        fitting = _level(sizes, self.left - fixed)
        if fitting < cap and (not shrink or fitting < _LEAST_EXCERPT):
            spoken = [
                message for message in turn if message.type != "tool" and not getattr(message, "tool_calls", None)
            ]
            if shrink and 0 < len(spoken) < len(turn):
                self.drop([message for message in turn if message not in spoken])
                return self.turn(spoken, cap, shrink=True)
            self.drop(turn)
            return []
        cap = min(cap, fitting)
        kept = [
            message if size <= cap else self._excerpt(message, int(cap))
            for message, size in zip(turn, sizes, strict=True)
        ]
        shortened = sum(_size(new, self.budget) for new, size in zip(kept, sizes, strict=True) if size > cap)
        self.spent += fixed + shortened + sum(size for size in sizes if size <= cap)
        return kept

    def _excerpt(self, message: BaseMessage, tokens: int) -> BaseMessage:
        self.dropped.append(Dropped(message.id or "", _SHORTENED, text_of(message)[:200]))
        text = text_of(message) + " [attachment]" * bool(_attachments(message))
        return message.model_copy(update={"content": shorten(text, tokens)})

    def drop(self, messages: Sequence[BaseMessage]) -> None:
        self.dropped += [Dropped(message.id or "", OVER_BUDGET, text_of(message)[:200]) for message in messages]


def fit(
    pins: Sequence[Pin], turns: Sequence[list[BaseMessage]], older: int, hits: Sequence[Hit], budget: int | None
) -> Recall:
    """`turns` are oldest first; the first `older` of them come before the messages that the caller supplied."""
    purse = _Purse(budget)
    # Shortest first, so that one long pin cannot evict the rest.
    pinned = [kept for pin in sorted(pins, key=lambda pin: len(pin.text)) for kept in purse.pin(pin)]

    priced = [(hit, _hit_cost(hit)) for hit in hits]
    others = (
        sum(map(_fixed_cost, turns)) + sum(cost for _, cost in priced) + purse.opening(prompt.HITS_TITLE) * bool(hits)
    )
    sizes = [_size(message, purse.budget) for turn in turns for message in turn]
    cap = max(_level(sizes, purse.left - others), _fair_share(purse.budget))

    kept = [purse.turn(turn, cap, shrink=True) for turn in turns[-1:]]
    relevant = Hits(bought for hit, cost in priced[:1] for bought in purse.hit(hit, cost, shrink=True))
    for turn in reversed(turns[:-1]):
        if kept[-1]:
            kept.append(purse.turn(turn, cap, shrink=False))
        else:
            purse.drop(turn)  # A window has no holes.
            kept.append([])
    relevant += [bought for hit, cost in priced[1:] for bought in purse.hit(hit, cost, shrink=False)]
    kept.reverse()
    return Recall(
        history=[message for turn in kept for message in turn],
        relevant=relevant,
        pinned=sorted(pinned, key=lambda pin: (pin.user_id is None, pin.key)),
        tokens=purse.spent,
        max_tokens=budget,
        dropped=purse.dropped,
        _older=sum(map(len, kept[:older])),
    )
