"""Pick a pool of candidates for a query, and measure each one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Rows, Scores, Vectors
from conversational.recall.ranker.corpus import REACH, Corpus
from conversational.recall.ranker.keywords import Matches
from conversational.recall.ranker.meaning import Meaning, VectorSource
from conversational.recall.ranker.query import Query
from conversational.recall.ranker.weights import RULES, WEIGHTS
from conversational.recall.statements.relevance import MessageRelevance

# A query is vague if its best match has at most so many of its terms, and precise from so many on.
_VAGUE_TERMS, _PRECISE_TERMS = 2, 3
# The same by meaning: the similarity of the nearest statement.
_VAGUE_SIMILARITY, _PRECISE_SIMILARITY = 0.65, 0.75
_POOL = 100
_WIDENED = 10
_BARRED = np.float32(100)
_FEEDBACK = 5
_STATEMENTS = 30
_DAY = 86400.0
AROUND = [step for step in range(-REACH, REACH + 1) if step]


class Nearest(VectorSource, Protocol):
    def nearest(self, vector: Vectors, count: int, hidden: NDArray[np.bool_]) -> Sequence[int]:
        """The `seq`s of passages, nearest first, among them the nearest `count` of rows that are not `hidden`."""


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
    # The row in `Statements` of each candidate's most relevant statement, or -1.
    statement: Rows

    def best_passage(self, candidate: int) -> int:
        end = self.starts[candidate + 1] if candidate + 1 < len(self.starts) else None
        return int(self.passage_scores[self.starts[candidate] : end].argmax())


def weigh(signals: dict[str, Scores]) -> Scores:
    weights = np.array([(WEIGHTS.get(name) or RULES.get(name, 0)) for name in signals], np.float32)
    total: Scores = np.einsum("s,sr->r", weights, np.array(list(signals.values()), np.float32))
    return total


class WordSignals:
    """The signals that need no vector, for every message. They are measured while the query is being embedded."""

    def __init__(self, corpus: Corpus, query: Query, hidden: NDArray[np.bool_]) -> None:
        self.hidden = hidden
        self.matches = Matches(corpus, query)
        self.signals = _text_signals(corpus, query, self.matches)
        self.scores = weigh(self.signals)


def measure(
    corpus: Corpus,
    query: Query,
    words: WordSignals,
    meaning: Meaning,
    relevance: MessageRelevance,
    vectors: Nearest,
    limit: int,
    wanted: int | None = None,
) -> Pool:
    """Every index takes this one path. It only names its nearest passages, and the pool's are then scored exactly.

    The row `wanted` is measured whatever its chances.
    """
    matches, everywhere, base, hidden = words.matches, words.signals, words.scores, words.hidden
    size = max(_POOL, 6 * limit)
    chosen = np.zeros(len(corpus), bool)
    chosen[_top(base - _BARRED * (hidden | corpus.repeated.values), size)] = True
    chosen[_top(everywhere["keywords"] + everywhere["literal"] - _BARRED * hidden, size // 4)] = True

    best_statement = _best_statements(corpus, query, relevance)
    relevant = np.append(relevance.score, -_BARRED)[best_statement]
    chosen[_top(relevant, min(_STATEMENTS, int((best_statement >= 0).sum())))] = True

    if meaning.query is not None:
        seqs = vectors.nearest(meaning.query, size, hidden)
        near = corpus.rows_of(seqs)
        near = near[~hidden[near]][:size]
        around = corpus.neighbours(near[:_WIDENED], (-1, 1, 2))
        chosen[near] = chosen[around[around >= 0]] = True
    if wanted is not None:
        chosen[wanted] = True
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
    signals |= _statement_signals(relevance, best_statement[rows])
    scores = base[rows] + weigh({name: signals[name] for name in ("meaning", "nearby_meaning")})
    # What a query needs by inference matters the less, the more of its own words some message has.
    matched_terms = float(coverage.max(initial=0)) * len(query.terms)
    by_inference = float(np.interp(matched_terms, (_VAGUE_TERMS, _PRECISE_TERMS), (1, 0))) if query.is_personal else 0.0
    nearest = relevance.similarity[relevance.visible].max(initial=0)
    by_inference *= float(np.interp(nearest, (_VAGUE_SIMILARITY, _PRECISE_SIMILARITY), (1, 0)))
    scores += by_inference * weigh({name: signals[name] for name in ("topic", "inference")})
    signals["feedback"] = meaning.likeness_to(_top(scores, _FEEDBACK))
    scores += weigh({"feedback": signals["feedback"]})
    return Pool(rows, signals, scores, meaning, coverage, starts, shares + meaning.by_passage, best_statement[rows])


def _best_statements(corpus: Corpus, query: Query, relevance: MessageRelevance) -> Rows:
    """For each message, its statement that bears most on the query, or -1."""
    best = np.full(len(corpus), -1, np.intp)
    if query.asks_assistant:
        return best
    order = np.argsort(relevance.score, kind="stable")
    order = order[relevance.visible[order]]
    best[relevance.messages[order]] = order
    if len(corpus.names) > 1:  # Between named people, neither is "the user".
        best[corpus["name"] >= 0] = -1
    return best


def _statement_signals(relevance: MessageRelevance, statement: Rows) -> dict[str, Scores]:
    def of_candidates(values: Scores) -> Scores:
        return np.append(values, 0)[statement]

    return {
        "statement_meaning": of_candidates(relevance.similarity),
        "inference": of_candidates(relevance.inference * relevance.lasts),
        "lasting": of_candidates(relevance.lasts),
        "topic": of_candidates(relevance.topic * relevance.lasts),
    }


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
        "date": _closeness(corpus, query) if query.periods else nothing,
        # Between named people, neither is "the user".
        "by_user": nothing if query.asks_assistant else corpus["by_user"] & (corpus["name"] < 0),
        "first_person": nothing if query.asks_assistant else corpus["first_person"],
        "bare_question": corpus["bare_question"],
    }


def _closeness(corpus: Corpus, query: Query) -> Scores:
    """1 inside a period, and fading outside it: slowly afterwards, since people tell of things days later."""
    closeness, times = np.zeros(len(corpus), np.float32), query.clock.local_times(corpus["at"], corpus["offset"])
    for period in query.periods:
        start, end = map(query.clock.comparable, period)
        days = np.maximum(times - end, 0) / 5 + np.maximum(start - times, 0) / 1.5
        np.maximum(closeness, np.exp(-days / _DAY), out=closeness)
    return closeness


def _of_best(scores: Scores) -> Scores:
    return scores / np.float32(max(float(scores.max()), 1e-9))


def _top(scores: Scores, count: int) -> Rows:
    """The positions of the highest scores; among equals, the latest."""
    if len(scores) <= count or not count:
        return np.arange(min(len(scores), count))
    bar = np.sort(scores)[-count]  # Quicker than partitioning, when many scores are equal.
    above = np.flatnonzero(scores > bar)
    return np.concatenate([above, np.flatnonzero(scores == bar)[len(above) - count :]])
