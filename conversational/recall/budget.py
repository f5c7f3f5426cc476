"""Spend the token budget: on pins, the latest turn, the best hits, actions, the window, other hits, and the profile."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from conversational.messages import text_of
from conversational.recall import prompt, replay
from conversational.recall.costs import LEAST_EXCERPT, MESSAGE_TOKENS, fair_share, fixed_cost, size_of
from conversational.recall.passages import HITS_TITLE
from conversational.recall.tokens import count_tokens, shorten
from conversational.records import Dates, Dropped, Hit, Hits, Pin, Recall

OVER_BUDGET = "over the token budget"
_SHORTENED = "shortened to fit the token budget"

_MISFITS_IN_A_ROW = 6
# The most of a profile that its episode may take; and of what notes have to spend, that summaries may.
_EPISODE_SHARE, _SUMMARIES_SHARE, _ONE_SUMMARY = 0.15, 0.5, 60
# Actions make long hits, so the profile gives up one token for every so many of theirs.
_ACTIONS_SHARE_PAID = 2


class NotesOnOffer(NamedTuple):
    """A scope's notes, as far as a profile can use them. The most wanted come first."""

    # The facts that may take a statement's place, or None; and those that must come, given what is quoted.
    standing_for: Callable[[Hit], list[Hit] | None]
    urgent: Callable[[Sequence[Hit]], list[Hit]]
    summaries: list[Hit]
    facts: Iterable[list[Hit]]


@dataclass
class Retrieved:
    """What a search found for a turn, before the budget is applied.

    `statements` are groups, the most wanted first, each to be shown whole or not at all. `episode` has the
    messages that the profile shows because of when they were said, the most wanted first.
    """

    hits: list[Hit] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    statements: Iterable[list[Hit]] = ()
    episode: list[Hit] = field(default_factory=list)
    notes: NotesOnOffer | None = None
    # The session's latest actions, latest first; and the hits of shared memories, best first.
    actions: list[Hit] = field(default_factory=list)
    shared: list[Hit] = field(default_factory=list)
    shared_pins: list[Pin] = field(default_factory=list)


def _level(sizes: Sequence[int], room: float) -> float:
    """The highest cap on each size that keeps their sum within `room`."""
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > room:
            return room // (len(sizes) - done)
        room -= size
    return math.inf


def _hit_cost(hit: Hit) -> int:
    return sum(count_tokens(line) + 1 for line in prompt.hit_lines(prompt.with_later([hit])))


class _Budget:
    """The tokens of one turn. Each method pays for what fits, returns that, and notes the rest in `dropped`."""

    def __init__(self, tokens: int | None, today: str) -> None:
        self.total = math.inf if tokens is None else tokens
        self.spent = 0
        self.dropped: list[Dropped] = []
        self._today = today
        self._titles: set[str] = set()
        self._costs: dict[int, tuple[Hit, int]] = {}
        # By `seq`, the actions that are paid for. Each is shown once, for however many reasons it comes.
        self.actions: dict[int, Hit] = {}

    def copy(self) -> _Budget:
        other = copy.copy(self)
        other._titles, other.actions = set(self._titles), dict(self.actions)
        return other

    @property
    def left(self) -> float:
        return self.total - self.spent

    def opening(self, title: str) -> int:
        """What the block's frame and this section's title would add."""
        if title in self._titles:
            return 0
        if self._titles:
            return count_tokens(title) + 1
        frame = f"{prompt.OPENING}\n{self._today}\n{prompt.CLOSE}\n\n{prompt.ACKNOWLEDGEMENT}"
        return count_tokens(title) + 1 + count_tokens(frame) + 2 * MESSAGE_TOKENS

    def pay(self, title: str, cost: int, limit: float = math.inf) -> bool:
        """Pay for lines under a title, unless that takes the spending past the total or past `limit`."""
        cost += self.opening(title)
        if self.spent + cost > min(self.total, limit):
            return False
        self.spent += cost
        self._titles.add(title)
        return True

    def pin(self, pin: Pin, title: str = prompt.PINS_TITLE) -> list[Pin]:
        if self.pay(title, count_tokens(prompt.pin_line(pin), self.left) + 1):
            return [pin]
        room = int(self.left - self.opening(title)) // 2
        short = replace(pin, text=shorten(pin.text, room)) if room >= LEAST_EXCERPT else None
        if short and self.pay(title, count_tokens(prompt.pin_line(short)) + 1):
            self.dropped.append(Dropped(pin.key, _SHORTENED, pin.text[:200]))
            return [short]
        self.dropped.append(Dropped(pin.key, OVER_BUDGET, pin.text[:200]))
        return []

    def cost_of(self, hit: Hit) -> int:
        if id(hit) not in self._costs:
            self._costs[id(hit)] = hit, _hit_cost(hit)
        return self._costs[id(hit)][1]

    def hits(self, hits: Iterable[Hit], title: str = HITS_TITLE, *, shrink: bool = False) -> list[Hit]:
        bought: list[Hit] = []
        for hit in hits:
            whole = self.hit(hit, title)
            short = self._shortened(hit, title) if shrink and not whole else None
            if not whole:
                self.dropped.append(
                    Dropped(hit.message.id or "", _SHORTENED if short else OVER_BUDGET, hit.excerpt[:200])
                )
            bought += filter(None, [whole or short])
        return bought

    def hit(self, hit: Hit, title: str, limit: float = math.inf) -> Hit | None:
        """An action is paid for together with the later ones, so that it is never shown alone when it is stale."""
        if not hit._is_action or title == prompt.SHARED_TITLE:
            return hit if self.pay(title, self.cost_of(hit), limit) else None
        new = {
            each._seq: replace(each, _later=()) for each in prompt.with_later([hit]) if each._seq not in self.actions
        }
        if not self.pay(prompt.ACTIONS_TITLE, sum(map(_hit_cost, new.values())), limit):
            return None
        self.actions |= new
        paid = self.actions[hit._seq]
        return replace(hit, excerpt=paid.excerpt, partner=paid.partner)

    def _shortened(self, hit: Hit, title: str) -> Hit | None:
        hit = replace(hit, partner=None)
        opening = self.opening(prompt.ACTIONS_TITLE if hit._is_action else title)
        room = int(self.left) - opening - _hit_cost(replace(hit, excerpt=" "))
        for tokens in (room, room * 3 // 4) if room >= LEAST_EXCERPT else ():  # Quoting can add some.
            if short := self.hit(replace(hit, excerpt=shorten(hit.excerpt, tokens)), title):
                return short
        return None

    def turn(self, turn: Sequence[BaseMessage], cap: float, *, shrink: bool) -> list[BaseMessage]:
        sizes = [size_of(message, self.total) for message in turn]
        fixed = fixed_cost(turn)
        fitting = _level(sizes, self.left - fixed)
        if fitting < cap and (not shrink or fitting < LEAST_EXCERPT):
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
        shortened = sum(size_of(new, self.total) for new, size in zip(kept, sizes, strict=True) if size > cap)
        self.spent += fixed + shortened + sum(size for size in sizes if size <= cap)
        return kept

    def _excerpt(self, message: BaseMessage, tokens: int) -> BaseMessage:
        self.dropped.append(Dropped(message.id or "", _SHORTENED, text_of(message)[:200]))
        text = text_of(message) + (f" {replay.ATTACHMENT}" if replay.attachments_of(message) else "")
        return message.model_copy(update={"content": shorten(text, tokens)})

    def drop(self, messages: Sequence[BaseMessage]) -> None:
        self.dropped += [Dropped(message.id or "", OVER_BUDGET, text_of(message)[:200]) for message in messages]


class _ProfileBudget:
    """The profile's share of what is left. Nothing is shown twice, in the profile or among the hits."""

    def __init__(self, budget: _Budget, tokens: int, hits: Sequence[Hit]) -> None:
        self._budget, self.end = budget, budget.spent + min(tokens, budget.left)
        self._shown: dict[int, list[str]] = {}
        self._line_heads: set[str] = set()
        self.profile: list[Hit] = []
        self._note([*hits, *(hit.partner for hit in hits if hit.partner and not hit._is_action)])

    def episode(self, hits: Sequence[Hit], limit: float) -> None:
        for hit in hits:
            is_shown = hit._seq in self._shown if hit._seq else self._is_shown(hit)
            if not is_shown and self._budget.pay(prompt.title_of(hit), _hit_cost(hit), min(limit, self.end)):
                self.profile.append(hit)
                self._note([hit])

    def statements(self, groups: Iterable[list[Hit]]) -> None:
        misfits = 0
        for group in groups:
            if not (new := [hit for hit in group if not self._is_shown(hit)]):
                continue
            if new[0]._is_action:
                action = self._budget.hit(new[0], prompt.ACTIONS_TITLE, self.end)
                self.profile += filter(None, [action])
                self._note(filter(None, [action and new[0]]))
                continue
            heads = {prompt.line_head(hit) for hit in new} - self._line_heads
            cost = sum(count_tokens(head) + 1 for head in heads)
            cost += sum(count_tokens(prompt.statement_text(hit)) for hit in new)
            if self._budget.pay(prompt.title_of(new[0]), cost, self.end):
                self.profile += new
                self._line_heads |= heads
                self._note(new)
                misfits = 0
            elif (misfits := misfits + 1) == _MISFITS_IN_A_ROW:
                return

    def has(self, hits: Iterable[Hit]) -> bool:
        return all(map(self._is_shown, hits))

    def _is_shown(self, hit: Hit) -> bool:
        return any(hit.excerpt in excerpt for excerpt in self._shown.get(hit._seq, ()))

    def _note(self, hits: Iterable[Hit]) -> None:
        for hit in hits:
            self._shown.setdefault(hit._seq, []).append(hit.excerpt)


def _fit_profile(
    budget: _Budget, tokens: int, for_notes: int, hits: Sequence[Hit], retrieved: Retrieved
) -> tuple[_Budget, list[Hit]]:
    """It is first filled as if there were no notes. They get the room that it leaves, that they save, and their own."""
    before, plain = budget.copy(), _ProfileBudget(budget, tokens, hits)
    plain.episode(retrieved.episode, budget.spent + _EPISODE_SHARE * (plain.end - budget.spent))
    episode = list(plain.profile)
    plain.statements(retrieved.statements)
    if not (notes := retrieved.notes):
        return budget, plain.profile

    share, said = _ProfileBudget(before, tokens, hits), plain.profile[len(episode) :]
    groups = [[hit] if (facts := notes.standing_for(hit)) is None else facts for hit in said]
    share.episode(episode, math.inf)
    share.statements(groups)
    if all(map(share.has, groups)) and len(share.profile) >= len(episode):
        budget = before
    else:
        share = plain
    share.end = min(share.end + for_notes, budget.total)
    share.statements([fact] for fact in notes.urgent([*hits, *share.profile]))
    share.episode(notes.summaries, budget.spent + _SUMMARIES_SHARE * (share.end - budget.spent) + _ONE_SUMMARY)
    share.statements(notes.facts)
    return budget, share.profile


def fit(
    pins: Sequence[Pin],
    turns: Sequence[list[BaseMessage]],
    retrieved: Retrieved,
    dates: Dates,
    max_tokens: int | None,
    profile_tokens: int,
    inline: bool = False,
    notes_tokens: int = 0,
) -> Recall:
    """`turns` are the window's, oldest first. If `inline`, they will be quoted in the block."""
    budget = _Budget(max_tokens, dates.today)
    # Shortest first, so that one long pin cannot evict the rest.
    pinned = [kept for pin in sorted(pins, key=lambda pin: len(pin.text)) for kept in budget.pin(pin)]
    notices = [
        kept
        for pin in sorted(retrieved.shared_pins, key=lambda pin: len(pin.text))
        for kept in budget.pin(pin, prompt.SHARED_TITLE)
    ]

    if inline and turns:
        # Quoting adds to each line, most of all for line breaks and quotation marks.
        lines = [line for turn in turns for line in prompt.history_lines(turn)]
        quoting = sum(3 + min(line.count("\\"), int(min(budget.total, len(line))) // 8) for line in lines)
        if not budget.pay(prompt.WINDOW_TITLE, quoting):
            budget.drop([message for turn in turns for message in turn])
            turns = []

    priced = [*retrieved.hits, *retrieved.actions, *retrieved.shared]
    others = sum(map(fixed_cost, turns)) + sum(map(budget.cost_of, priced))
    others += budget.opening(HITS_TITLE) if priced else 0
    if dates.window:
        others += count_tokens(dates.window) + 1 if priced else budget.opening(dates.window)
    sizes = [size_of(message, budget.total) for turn in turns for message in turn]
    cap = max(_level(sizes, budget.left - others), fair_share(budget.total))

    kept = [budget.turn(turn, cap, shrink=True) for turn in turns[-1:]]
    budget.hits(retrieved.actions[:1], shrink=True)
    relevant = Hits(budget.hits(retrieved.hits[:1], shrink=True))
    shared = budget.hits(retrieved.shared[:1], prompt.SHARED_TITLE, shrink=True)
    budget.hits(retrieved.actions[1:])
    if dates.window and not budget.pay(dates.window, 0):
        dates = dates._replace(window="")
    for turn in reversed(turns[:-1]):
        if kept[-1]:
            kept.append(budget.turn(turn, cap, shrink=False))
        else:
            budget.drop(turn)  # A window has no holes.
            kept.append([])
    relevant += budget.hits(retrieved.hits[1:])
    shared += budget.hits(retrieved.shared[1:], prompt.SHARED_TITLE)

    for_actions = sum(_hit_cost(hit) for hit in relevant if hit._is_action)
    profile_tokens -= min(for_actions, profile_tokens) // _ACTIONS_SHARE_PAID
    budget, profile = _fit_profile(budget, profile_tokens, notes_tokens, relevant, retrieved)
    elsewhere = {hit._seq for hit in (*relevant, *profile)}
    return Recall(
        history=[message for turn in reversed(kept) for message in turn],
        relevant=relevant,
        pinned=sorted(pinned, key=lambda pin: (pin.user_id is None, pin.key)),
        tokens=budget.spent,
        max_tokens=max_tokens,
        dropped=budget.dropped + retrieved.dropped,
        profile=Hits(prompt.in_time_order(profile)),
        _dates=dates,
        actions=Hits(prompt.in_time_order(hit for seq, hit in budget.actions.items() if seq not in elsewhere)),
        shared=[*sorted(notices, key=lambda pin: pin.key), *shared],
    )
