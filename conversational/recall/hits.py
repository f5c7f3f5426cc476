"""From a ranking to the messages that come back: which are related, and which of those add something."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from conversational.recall import episodes
from conversational.recall.actions import Actions
from conversational.recall.columns import Mask, Scores, best_of, on_the_scale
from conversational.recall.items import ASSISTANT, USER, Flag
from conversational.recall.passages import Span
from conversational.recall.quotes import NEXT_TO_A_MATCH, Quote
from conversational.recall.rank import Ranking, closeness_in_time
from conversational.recall.updates import later_words
from conversational.records import FROM_THAT_TIME, LAST_SITTING

LATER_WORD = "may change a match"
# Being from the right time makes a message related, and no more.
RELATED = 0.5

_HALF_RELATED, _LENDS_FROM = 0.3, 0.51
# A lasting sentence is related if it lies so many standard deviations toward what the query needs; or for an
# embedder that has no judge yet, toward the query itself.
_NEEDED = 2.0
_ABOUT_A_TIME = 0.15
_SAME_QUESTION = 0.857
_SHORT_TERMS, _ECHO_TERMS, _ECHO_SOURCES = 8, 30, 12
_WITH_UPDATES, _VAGUE_TERMS = 2, 3
# Among hits that are chosen by their time, one place in so many may go to an action.
_PLACES_AN_ACTION = 4
_PARTNER_CHARS, _EPISODE_TOKENS = 300, 200
# A passage that is related by one of its sentences is cut to that, if it is longer than this.
_WHOLE_CHARS = 200
# A turn takes an action only if its score is this near the best.
_ACTION_WITHIN = 2.0


@dataclass(frozen=True)
class Choice:
    """`repeats` are related, but say nothing that the query or a better hit does not. `misses` came nearest."""

    hits: list[Quote]
    repeats: list[Quote]
    misses: list[Quote]


def too_low(similarity: float) -> str:
    """Rounded up, the figure could reach the threshold that it missed."""
    return f"similarity {math.floor(similarity * 100) / 100:.2f} is too low"


def _lent(similarity: Scores) -> Scores:
    """That of a message which comes for another's sake."""
    return on_the_scale(similarity, 0, _LENDS_FROM, 1, top=0.7)


class HitChooser:
    """`hidden` marks the messages that may not come back, and `in_view` those of them that the agent has anyway."""

    def __init__(self, ranking: Ranking, hidden: Mask, in_view: Mask, actions: Actions) -> None:
        self._ranking, self._hidden, self._in_view = ranking, hidden, in_view
        self._catalog, self._layout = ranking.catalog, ranking.catalog.layout
        self._actions = actions
        self._role = ranking.catalog.messages["role"]
        self._asked = {code for term in ranking.query.terms if term.weight == 1 for code in term.hashes}
        # A message counts as its best item does.
        self._score = np.full(len(hidden), -np.inf, np.float32)
        np.maximum.at(self._score, self._layout.message, ranking.score)
        self._evidence = self._weigh_evidence()
        self._similarity = functools.reduce(np.maximum, self._evidence.values()).astype(float).round(6)[:-1]

    def choose(self, limit: int, least: float, *, resumes: bool) -> Choice:
        """`least` is `min_similarity`. `resumes` says that the query asks to go on from last time."""
        rows, reason = [], ""
        if episodes.asks_about_a_time(self._ranking):
            rows, reason = episodes.spread(self._ranking, self._hidden, limit), FROM_THAT_TIME
        elif resumes:
            rows, reason = episodes.where_it_stopped(self._ranking, self._hidden, limit), LAST_SITTING
        if rows and least <= RELATED:
            timed = Quote(0, reason, max_tokens=_EPISODE_TOKENS, similarity=RELATED)
            quotes = [timed._replace(row=row, cosine=self._quote(row).cosine) for row in rows]
            done = self._actions.last_beside(rows, timed._replace(max_tokens=None))[: limit // _PLACES_AN_ACTION]
            return Choice([*quotes[: limit - len(done)], *done], [], [])
        return self.related(limit, least)

    def related(self, limit: int, least: float) -> Choice:
        is_related = self._similarity >= least
        chosen, repeats = self._distinct(np.where(is_related, self._score, -np.inf), limit)
        misses = best_of(np.where(is_related | np.isinf(self._score), -np.inf, self._similarity), 3).tolist()
        hits = self._with_later_words([self._quote(row) for row in chosen], limit, least)
        missed = [Quote(row, "", similarity=float(self._similarity[row])) for row in misses]
        return Choice(hits, [self._quote(row) for row in repeats[:limit]], missed)

    def is_worth_its_room(self, hit: Quote) -> bool:
        """Whether a turn should pay for it. An action costs several times the tokens of a remark."""
        return hit.action is None or hit.score is None or hit.score > self._score.max() - _ACTION_WITHIN

    def explain(self, row: int, limit: int, least: float) -> str | None:
        """Why a message would not come back, if that is for its similarity or its score."""
        similarity, score = float(self._similarity[row]), self._score[row]
        if np.isinf(score):
            return None
        if episodes.asks_about_a_time(self._ranking):
            return "the query asks about a time, and others were chosen for it"
        if similarity < least:
            return f"{too_low(similarity)}, for min_similarity={least}"
        better = int(((self._similarity >= least) & (self._score > score)).sum())
        if better < limit and not self.is_worth_its_room(self._quote(row)):
            return f"score {score:.1f} is too far below the best, {self._score.max():.1f}, for an action"
        if better < limit or self._says_nothing(row):
            return "adds nothing new: it is a pleasantry, the same question, or a repeat"
        measures = f"similarity {similarity:.2f} and score {score:.1f}"
        return f"{measures}, but {better} rank higher by their scores, for long_term_messages={limit}"

    def _weigh_evidence(self) -> dict[str, Scores]:
        """Each kind of evidence that a message is related, on the one scale."""
        ranking, layout, best = self._ranking, self._layout, self._layout.best_by_message
        meaning = ranking.scale.similarity(best(ranking.meaning.cosine * layout.is_passage))
        keywords = on_the_scale(best(ranking.keywords), 0, 0.5, 1, top=0.85)
        # A message shares in a related neighbour's similarity, and stays below it. The reply to a match needs no more
        # than that. Any other must be half related itself, or a match would bring along whatever was said next.
        own = np.maximum(meaning, keywords) * np.append(~self._hidden, False)
        around = own[layout.nearby].max(axis=0) * (own >= _HALF_RELATED)
        evidence = {
            "meaning": meaning,
            "keywords": keywords,
            "one sentence": ranking.scale.similarity(best(ranking.meaning.cosine * (layout.lasting >= 0.5))),
            NEXT_TO_A_MATCH: _lent(np.maximum(around, own[layout.previous])),
        }
        if ranking.query.context or ranking.query.subject:
            evidence["meaning in context"] = ranking.scale.similarity(
                best(ranking.meaning.in_context * layout.is_passage)
            )
        intent = ranking.query.intent
        if ranking.query.periods and intent.period > _ABOUT_A_TIME:
            evidence[FROM_THAT_TIME] = RELATED * np.append(
                closeness_in_time(ranking.catalog, ranking.query) == 1, False
            )
        if ranking.query.is_personal:
            toward = ranking.meaning.needed if self._catalog.judge else ranking.meaning.centred
            needed = best(toward * (layout.lasting >= 0.5))
            evidence["topic"] = on_the_scale(needed, _NEEDED / 2, _NEEDED, 3 * _NEEDED, top=0.6)
        return evidence

    def _best_first(self, scores: Scores, count: int) -> Iterator[int]:
        """Among equals, the latest. Only as many are sorted as are likely to be needed."""
        rest = np.flatnonzero(scores > -np.inf)
        while len(rest):
            own = scores[rest].round(3)
            is_next = own >= np.partition(own, -min(count, len(own)))[-min(count, len(own))]
            rows, rest, count = rest[is_next], rest[~is_next], 4 * count
            yield from rows[np.lexsort((-self._catalog.messages["seq"][rows], -own[is_next]))].tolist()

    def _distinct(self, scores: Scores, limit: int) -> tuple[list[int], list[int]]:
        """Set aside what adds nothing, and all but the latest of messages that say the same."""
        messages = self._catalog.messages
        chosen: dict[object, int] = {}
        repeats: list[int] = []
        ranked = self._best_first(scores, 4 * limit)
        best = list(islice(ranked, _ECHO_SOURCES))
        sources = [*best, *np.flatnonzero(self._in_view)[-_ECHO_SOURCES:].tolist()]
        for row in chain(best, ranked):
            if len(chosen) == limit:
                break
            if self._says_nothing(row) or self._is_echo(row, sources):
                repeats.append(row)
            elif (twin := chosen.setdefault(saying := self._saying(row), row)) != row:
                if messages["seq"][row] > messages["seq"][twin] and not self._ranking.query.periods:
                    chosen[saying], row = row, twin
                repeats.append(row)
        return list(chosen.values()), repeats

    def _saying(self, row: int) -> object:
        """The same words from two people are two facts, and "Yes" says whatever it answers."""
        layout, messages, content = self._layout, self._catalog.messages, self._catalog.items["content"]
        if layout.is_action[row]:
            return tuple(content[layout.message == row].tolist())
        if layout.passages[row] > 1 or not layout.length[row]:
            own = messages["wording"][row]
        else:
            own = content[layout.first_item[row]]
        before = layout.previous[row]
        answers = content[layout.first_item[before]] if layout.length[row] < 3 and self._ends_asking(before) else 0
        return own, messages["name"][row], answers

    def _says_nothing(self, row: int) -> bool:
        """Whether it is a pleasantry that answers no question, or only asks what the query asks."""
        layout, first = self._layout, self._layout.first_item[row]
        if layout.has(Flag.POLITE)[first]:
            return not (self._role[row] == USER and self._ends_asking(layout.previous[row]))
        if not layout.has(Flag.ASKS)[first]:
            return False
        is_alike = self._evidence["meaning"][row] > _SAME_QUESTION and not layout.has(Flag.NUMBER)[first]
        return bool(is_alike) or self._catalog.terms_of(layout.items_of(row)) == self._asked

    def _is_echo(self, row: int, sources: list[int]) -> bool:
        """Whether it is a short reply that repeats the user's own word, or a bare question that would bring one."""
        catalog, layout = self._catalog, self._layout
        if self._role[row] == USER and layout.has(Flag.ASKS)[layout.first_item[row]]:
            row = int(layout.next[row])
        before = int(layout.previous[row])
        if before < 0 or self._role[row] != ASSISTANT or layout.is_action[row] or layout.length[row] > _ECHO_TERMS:
            return False
        if self._ranking.query.intent.assistant > 0.5 or catalog.messages["name"][before]:
            return False
        own = catalog.terms_of(layout.items_of(row))
        if layout.has(Flag.ASKS)[layout.first_item[before]]:
            own -= catalog.terms_of(layout.items_of(before))
        seq = catalog.messages["seq"]
        for source in sources:
            if (
                self._role[source] == USER
                and seq[source] < seq[row]
                and not layout.has(Flag.ASKS)[layout.first_item[source]]
            ):
                told = own & catalog.terms_of(layout.items_of(source))
                if 2 * len(told) >= len(own) > 0 and own & self._asked <= told:
                    return True
        return False

    def _with_later_words(self, hits: list[Quote], limit: int, least: float) -> list[Quote]:
        """What may have changed the best hits takes the last places, and at most half of them."""
        layout, messages = self._layout, self._catalog.messages
        # A precise query finds its later versions by itself.
        if self._ranking.query.periods or limit < 2 or len(self._ranking.query.terms) > _VAGUE_TERMS:
            return hits
        # Between named people, a later message on a subject is seldom a correction.
        told = {
            sentence: hit
            for hit in hits[:_WITH_UPDATES]
            if not (messages["name"][hit.row] and len(layout.names) > 1)
            and layout.lasting[sentence := self._best_item(hit.row, layout.is_told)] >= 0.3
        }
        later: dict[int, Quote] = {}
        for sentence, updates in later_words(self._ranking, list(told)).items():
            similarity = max(least, float(_lent(np.array(told[sentence].similarity))))
            for item in updates:
                quote = self._quote(int(layout.message[item]), item)
                later[quote.row] = (
                    quote if quote.similarity >= least else quote._replace(reason=LATER_WORD, similarity=similarity)
                )
        added = [quote for row, quote in later.items() if all(hit.row != row for hit in hits)][: limit // 2]
        for hit in reversed(hits[1:]):
            if len(hits) + len(added) > limit and hit.row not in later:
                hits.remove(hit)
        return (hits + added)[:limit]

    def _best_item(self, row: int, among: Mask | None = None) -> int:
        items = self._layout.items_of(row)
        own = slice(items.start, items.stop)
        is_among = self._layout.message[own] == row if among is None else among[own]
        return items[int(np.where(is_among, self._ranking.score[own], -np.inf).argmax())]

    def _quote(self, row: int, item: int | None = None) -> Quote:
        items, meaning = self._layout.items_of(row), self._ranking.meaning
        passages = slice(items.start, items.start + int(self._layout.passages[row]))
        item = self._best_item(row) if item is None else item
        reason = max(self._evidence, key=lambda name: self._evidence[name][row])
        cosine = min(max(float(meaning.cosine[passages].max()), -1), 1) if meaning.is_known[items.start] else None
        similarity = float(self._similarity[row])
        if self._layout.is_action[row] or self._layout.has(Flag.CALL)[item]:
            return self._actions.quote(
                Quote(row, reason, similarity=similarity, cosine=cosine, score=float(self._score[row]))
            )
        span = self._around(item, passages)
        # Beside a credential, a sentence may only say what follows it.
        is_cut = reason in ("topic", "one sentence") and not self._catalog.messages["has_secret"][row]
        told = self._best_item(row, self._layout.is_told) if is_cut and span[1] - span[0] > _WHOLE_CHARS else None
        if told is not None and self._layout.is_told[told]:
            span = int(self._catalog.items["start"][told]), int(self._catalog.items["end"][told])
        partner = self._partner(row, item)
        partner = partner._replace(similarity=similarity) if partner and not self._hidden[partner.row] else None
        return Quote(row, reason, span, None, False, similarity, cosine, float(self._score[row]), partner)

    def _around(self, item: int, passages: slice) -> Span:
        """The passage or two that hold an item."""
        start, end = self._catalog.items["start"], self._catalog.items["end"]
        spans = zip(start[passages].tolist(), end[passages].tolist(), strict=True)
        holding = [span for span in spans if span[0] < end[item] and span[1] > start[item]]
        return holding[0][0], holding[-1][1]

    def _partner(self, row: int, item: int) -> Quote | None:
        """What a hit says too little, or the wrong thing, without."""
        layout, role = self._layout, self._role[row]
        before, after, first = int(layout.previous[row]), int(layout.next[row]), layout.first_item[row]
        if (opener := layout.played_since[item]) >= 0 and layout.message[opener] != row:
            span = int(self._catalog.items["start"][opener]), int(self._catalog.items["end"][opener])
            return Quote(int(layout.message[opener]), NEXT_TO_A_MATCH, span)
        is_short = layout.length[row] <= _SHORT_TERMS
        # Whatever the user wrote is what the assistant answers. The user only answers a question.
        answers = before >= 0 and self._role[before] != role and (role == ASSISTANT or self._ends_asking(before))
        if layout.has(Flag.ASKS)[first] and after >= 0 and self._role[after] != role:
            return Quote(after, NEXT_TO_A_MATCH, (0, _PARTNER_CHARS))
        if is_short and answers:
            return self._end_of(before)
        if (
            layout.has(Flag.BACK)[first]
            and layout.sitting[earlier := int(layout.nearby[2][row])] == layout.sitting[row]
        ):
            return self._end_of(earlier)
        return None

    def _end_of(self, row: int) -> Quote:
        end = int(self._catalog.items["end"][self._last_passage(row)])
        return Quote(row, NEXT_TO_A_MATCH, (max(0, end - _PARTNER_CHARS), end))

    def _last_passage(self, row: int) -> int:
        return int(self._layout.first_item[row] + self._layout.passages[row] - 1)

    def _ends_asking(self, row: int) -> bool:
        return row >= 0 and bool(self._layout.has(Flag.QUESTION)[self._last_passage(row)])
