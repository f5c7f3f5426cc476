"""The one scorer. Every item gets a score, which orders it, and the measures that say whether it is related.

A score is the weighted sum of the signals below, which docs/recall.md explains. benchmarks/fit_scorer.py fits the
weights. Signals by message have one more row at the end, so that -1 can stand for no message.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conversational.recall.catalog import Catalog
from conversational.recall.columns import Mask, Rows, Scores, Vectors, lengths_of, products, unit
from conversational.recall.items import Flag
from conversational.recall.keywords import Matches
from conversational.recall.layout import Layout
from conversational.recall.query import CONTEXT_WEIGHT, Query
from conversational.recall.scale import Scale

# By name, those of each item; and those of each message, which count for all its items.
Signals = tuple[dict[str, Scores], dict[str, Scores]]

_DAY = 86400.0
# A few passages say little of how products spread, so they are joined by so many imagined ones with this spread.
_IMAGINED_PASSAGES, _USUAL_SPREAD = 60, 0.08
# Until an item has its vector, all of the query's terms stand for so many standard deviations of meaning.
_KEYWORDS_FOR_MEANING = 4.0
# What the terms of the turn before a follow-up weigh, beside its own. The fit has no follow-ups to learn this from.
_CARRIED_OVER = 2


class Asked(NamedTuple):
    """A query's vectors: its own, and that of its `subject`. `lent` are those that the catalog leaves to an index."""

    vector: Vectors
    subject: Vectors | None = None
    scale: Scale = Scale()
    lent: tuple[Rows, NDArray[Any]] | None = None


@dataclass(frozen=True)
class Meaning:
    """Each item's nearness to a query. All of it is 0 where `is_known` is False."""

    is_known: Mask
    # The plain cosine with the query; and with the query in its context, or without its speaker's name.
    cosine: Scores
    in_context: Scores
    # In standard deviations over the scope: nearness once the scope's mean is taken away, and to what the query needs.
    centred: Scores
    needed: Scores


@dataclass(frozen=True)
class Ranking:
    """One query's measure of every item. A hidden one's score is minus infinity."""

    catalog: Catalog
    query: Query
    score: Scores
    meaning: Meaning
    # The item's share of the query's terms, or of its rare codes.
    keywords: Scores
    scale: Scale


class Reading:
    """The part of a query's scores that needs no vector. It is worked out while the query is being embedded.

    `hidden` marks the messages that may not come back.
    """

    def __init__(self, catalog: Catalog, query: Query, hidden: Mask) -> None:
        self.catalog, self.query, self.matches = catalog, query, Matches(catalog, query)
        of_items, of_messages = word_signals(catalog, query, self.matches)
        by_message = _weighed(of_messages)
        by_message[:-1][hidden] = -np.inf
        self.score = _weighed(of_items) + by_message[catalog.layout.message]
        if catalog.layout.has_actions:  # A call may be hidden, and its result not.
            self.score[hidden[catalog.items["message"]]] = -np.inf


def rank(reading: Reading, asked: Asked | None) -> Ranking:
    catalog, query, matches = reading.catalog, reading.query, reading.matches
    meaning = measure_meaning(catalog, query, asked)
    # Without vectors, keywords are the only evidence, and a query's filler words must not outweigh them.
    coverage = matches.coverage(unknown_weight=1.0 if asked else 0.4)
    of_items, of_messages = meaning_signals(catalog.layout, query, meaning, coverage)
    score = reading.score + _weighed(of_items) + _weighed(of_messages)[catalog.layout.message]
    return Ranking(
        catalog, query, score, meaning, np.maximum(coverage, matches.literals), asked.scale if asked else Scale()
    )


def word_signals(catalog: Catalog, query: Query, matches: Matches) -> Signals:
    layout = catalog.layout
    task, asks_assistant = np.float32(query.sets_a_task), np.float32(query.intent.assistant)
    sitting_keywords = np.append(matches.in_sitting, np.float32(0))[layout.sitting]
    of_items = {
        "keywords": matches.coverage(unknown_weight=1.0) + _CARRIED_OVER * matches.carried_over,
        "phrase": matches.phrases,
        "literal": 3 * matches.literals,
        "lasting": layout.lasting * (1 - asks_assistant),
        "lasting passage": layout.lasting_passage * (1 - asks_assistant),
        "always, for a task": layout.always * task,
        "change": layout.change,
        "first person": layout.has(Flag.FIRST_PERSON) * (1 - asks_assistant),
        "only asks": layout.has(Flag.ASKS),
        "sentence": ~layout.is_passage,
        "sentence of a named speaker": ~layout.is_passage & layout.is_named,
        "user": layout.by_user & ~layout.is_named,
        "user, for a task": layout.by_user * task,
        "user, when the assistant is asked": layout.by_user * asks_assistant,
    }
    of_messages = {
        "message's keywords": matches.in_message,
        "nearby keywords": matches.nearby,
        "sitting's keywords": sitting_keywords,
        "sitting's keywords, for a task": sitting_keywords * task,
        "question's keywords, when the assistant is asked": matches.in_message[layout.previous] * asks_assistant,
        "passages": np.log(layout.passages),
        "opens a sitting": layout.opens_a_sitting,
    }
    if layout.has_actions:
        is_action, asks_a_fact = layout.is_action, np.float32(query.intent.fact + query.intent.assistant)
        of_messages |= {
            "action": is_action,
            "action, for a fact": is_action * asks_a_fact,
            "action's keywords": is_action * matches.in_message,
        }
    if len(query.speakers) == 1:
        of_messages["speaker"] = np.append(catalog.messages["name"] == query.speakers[0], False)
    if query.periods:
        of_messages["date"] = np.append(closeness_in_time(catalog, query), np.float32(0))
    return of_items, of_messages


def meaning_signals(layout: Layout, query: Query, meaning: Meaning, coverage: Scores) -> Signals:
    near = np.where(meaning.is_known, meaning.centred, np.float32(_KEYWORDS_FOR_MEANING) * coverage)
    best = layout.best_by_message(near)
    best_of_sitting = np.zeros(len(layout.sitting_length) + 1, np.float32)
    np.maximum.at(best_of_sitting, layout.sitting, best)
    of_items = {
        "meaning": near,
        "meaning of a sentence": near * ~layout.is_passage,
        "need": meaning.needed,
        "need that lasts, for a task": meaning.needed * layout.lasting * np.float32(query.sets_a_task),
    }
    of_messages = {
        "nearby meaning": best[layout.nearby].max(axis=0),
        "sitting's meaning": best_of_sitting[layout.sitting],
    }
    if layout.has_actions:
        of_messages["request's meaning"] = layout.is_action * best[layout.nearby[:2]].max(axis=0)
    return of_items, of_messages


def measure_meaning(catalog: Catalog, query: Query, asked: Asked | None) -> Meaning:
    layout, rows = catalog.layout, catalog.items["vector"]
    if asked is None or not len(catalog.vectors.values):
        nothing = np.zeros(len(rows), np.float32)
        return Meaning(nothing > 0, nothing, nothing, nothing, nothing)
    target = asked.vector if asked.subject is None else unit(asked.subject + CONTEXT_WEIGHT * asked.vector)
    if query.context:
        before = [layout.first_item[row] for row in catalog.rows_of(record.seq for record in query.context)]
        context = catalog.vectors_of(np.array([item for item in before if item < len(rows)], np.intp))
        target = unit(target + CONTEXT_WEIGHT * unit(unit(context).sum(axis=0)))
    need = unit(catalog.judge.needed_by(target)) if catalog.judge else np.zeros_like(target)

    directions, is_known = [asked.vector, target, layout.mean, need], rows >= 0
    found = products(catalog.vectors.values, directions).take(rows, axis=1)
    if asked.lent:
        found[:, asked.lent[0]], is_known[asked.lent[0]] = products(asked.lent[1], directions), True
    cosine, in_context, to_mean, to_need = found * is_known
    cosine /= lengths_of(asked.vector[None]) * catalog.items["length"]  # Rounding to float16 has changed both a little.
    away = target - layout.mean
    lengths = np.sqrt(np.maximum(1 - 2 * to_mean + layout.mean @ layout.mean, 1e-4) * max(away @ away, 1e-4))
    centred = (in_context - to_mean - layout.mean @ away) / lengths
    trust = catalog.judge.trust if catalog.judge else 0
    standard = (_standard(values, layout) * is_known for values in (centred, to_need))
    return Meaning(is_known, cosine, in_context, next(standard), next(standard) * trust)


def closeness_in_time(catalog: Catalog, query: Query) -> Scores:
    """For each message, 1 inside a period, and fading outside it: slowly afterwards, since people tell things later."""
    closeness = np.zeros(len(catalog), np.float32)
    for period in query.periods:
        times = query.clock.local_times(catalog.messages["at"], catalog.messages["offset"])
        start, end = map(query.clock.comparable, period)
        days = np.maximum(times - end, 0) / 5 + np.maximum(start - times, 0) / 1.5
        np.maximum(closeness, np.exp(-days / _DAY), out=closeness)
    return closeness


@functools.cache
def fitted_weights() -> dict[str, float]:
    return dict(json.loads(resources.files(__package__).joinpath("fitted", "weights.json").read_text("utf-8")))


def _weighed(values: Mapping[str, Scores]) -> Scores:
    weights = fitted_weights()
    total = np.zeros(len(next(iter(values.values()))), np.float32)
    for name, signal in values.items():
        total += np.float32(weights[name]) * signal
    return total


def _standard(values: Scores, layout: Layout) -> Scores:
    sample = values[layout.sample]
    mean = float(sample.sum()) / (len(sample) + 1)
    squares = float(sample @ sample) - len(sample) * mean**2 + _IMAGINED_PASSAGES * _USUAL_SPREAD**2
    spread = (squares / (len(sample) + _IMAGINED_PASSAGES)) ** 0.5
    return (values - np.float32(mean)) / np.float32(spread)
