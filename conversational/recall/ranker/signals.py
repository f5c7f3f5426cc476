"""Pick a pool of candidates for a query, and measure each one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from conversational.recall.ranker.corpus import REACH, Corpus, Rows
from conversational.recall.ranker.keywords import Matches, Scores
from conversational.recall.ranker.meaning import Meaning, VectorSource
from conversational.recall.ranker.query import Query
from conversational.recall.ranker.weights import RULES, WEIGHTS

_POOL = 100
_WIDENED = 10
_BARRED = np.float32(100)
_FEEDBACK = 5
_DAY = 86400.0
AROUND = [step for step in range(-REACH, REACH + 1) if step]


class Nearest(VectorSource, Protocol):
    def nearest(self, vector: NDArray[np.float32], count: int) -> Sequence[int]:
        """The `seq`s of the nearest `count` passages, nearest first."""


@dataclass
class Pool:
    """The candidates' rows, and for each its signals and the evidence that it is related at all."""

    rows: Rows
    signals: dict[str, Scores]
    scores: Scores
    meaning: Meaning
    coverage: Scores
    starts: Rows
    passage_scores: Scores

    def best_passage(self, candidate: int) -> int:
        end = self.starts[candidate + 1] if candidate + 1 < len(self.starts) else None
        return int(self.passage_scores[self.starts[candidate] : end].argmax())


def weigh(signals: dict[str, Scores]) -> Scores:
    weights = np.array([(WEIGHTS.get(name) or RULES.get(name, 0)) for name in signals], np.float32)
    total: Scores = np.einsum("s,sr->r", weights, np.array(list(signals.values()), np.float32))
    return total


def measure(
    corpus: Corpus,
    query: Query,
    asked: Sequence[NDArray[np.float32]],
    vectors: Nearest,
    hidden: NDArray[np.bool_],
    limit: int,
) -> Pool:
    """Every index takes this one path. It only names its nearest passages, and the pool's are then scored exactly.

    `asked` has the query's vector, then that of its `subject` if it has one. It is empty without an embedder.
    """
    matches = Matches(corpus, query)
    everywhere = _text_signals(corpus, query, matches)
    base = weigh(everywhere)
    size = max(_POOL, 6 * limit)
    chosen = np.zeros(len(corpus), bool)
    chosen[_top(base - _BARRED * (hidden | corpus.repeated.values), size)] = True
    chosen[_top(everywhere["keywords"] + everywhere["literal"] - _BARRED * hidden, size // 4)] = True

    meaning = Meaning(corpus, vectors, asked, query.context)
    if meaning.query is not None:
        seqs = vectors.nearest(meaning.query, size + min(int(hidden.sum()), 1000))
        near = corpus.rows_of(seqs)
        near = near[~hidden[near]][:size]
        around = corpus.neighbours(near[:_WIDENED], (-1, 1, 2))
        chosen[near] = chosen[around[around >= 0]] = True
    rows = np.flatnonzero(chosen & ~hidden)

    counts = corpus["passages"][rows]
    starts = np.cumsum(counts) - counts
    meaning.measure(rows)
    # Without vectors, keywords are the only evidence, and a query's filler words must not outweigh them.
    shares = matches.coverage(rows, starts, unknown_weight=1.0 if meaning.query is not None else 0.4)
    coverage = np.maximum.reduceat(shares, starts)

    signals = {name: values[rows] for name, values in everywhere.items()}
    # Until a message has its vector, its keywords stand in for it.
    signals["meaning"] = np.where(meaning.known, meaning.score, 3 * coverage)
    signals["nearby_meaning"] = of_neighbours(corpus, rows, signals["meaning"], AROUND).max(axis=1)
    scores = base[rows] + weigh({name: signals[name] for name in ("meaning", "nearby_meaning")})
    signals["feedback"] = meaning.likeness_to(_top(scores, _FEEDBACK))
    scores += weigh({"feedback": signals["feedback"]})
    return Pool(rows, signals, scores, meaning, coverage, starts, shares + meaning.by_passage)


def of_neighbours(corpus: Corpus, rows: Rows, values: Scores, steps: Sequence[int]) -> Scores:
    """The values of each row's neighbours; 0 for those outside `rows`."""
    spread = np.zeros(len(corpus) + 1, np.float32)
    spread[rows] = values
    return spread[corpus.neighbours(rows, steps)]


def _text_signals(corpus: Corpus, query: Query, matches: Matches) -> dict[str, Scores]:
    nothing = np.zeros(len(corpus), np.float32)
    speaker: Scores = nothing
    if len(query.speakers) == 1:
        speaker = corpus["name"] == query.speakers[0]
    elif query.asks_assistant:
        speaker = ~corpus["by_user"]
    return {
        "keywords": _of_best(matches.in_message()),
        "phrase": matches.phrases(),
        "nearby_keywords": _of_best(matches.in_neighbourhood()),
        "sitting_keywords": _of_best(matches.in_sitting()),
        "literal": matches.literals(),
        "speaker": speaker,
        "date": _closeness(corpus["at"], query) if query.periods else nothing,
        # Between named people, neither is "the user".
        "by_user": nothing if query.asks_assistant else corpus["by_user"] & (corpus["name"] < 0),
        "first_person": nothing if query.asks_assistant else corpus["first_person"],
        "bare_question": corpus["bare_question"],
    }


def _closeness(times: Scores, query: Query) -> Scores:
    """1 inside a period, and fading outside it: slowly afterwards, since people tell of things days later."""
    closeness = np.zeros(len(times), np.float32)
    for start, end in query.periods:
        days = np.maximum(times - end.timestamp(), 0) / 5 + np.maximum(start.timestamp() - times, 0) / 1.5
        np.maximum(closeness, np.exp(-days / _DAY), out=closeness)
    return closeness


def _of_best(scores: Scores) -> Scores:
    return scores / np.float32(max(float(scores.max()), 1e-9))


def _top(scores: Scores, count: int) -> Rows:
    """The positions of the highest scores; among equals, the latest."""
    if len(scores) <= count:
        return np.arange(len(scores))
    bar = np.sort(scores)[-count]  # Quicker than partitioning, when many scores are equal.
    above = np.flatnonzero(scores > bar)
    return np.concatenate([above, np.flatnonzero(scores == bar)[len(above) - count :]])
