"""What a text's words alone say about it, by linear models that are fitted on examples in fifteen languages.

benchmarks/fit_judge.py fits them. Items store what they say, so a new fit needs a new `items.VERSION`.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from importlib import resources
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conversational.recall.languages import POINTERS, PRETENDING
from conversational.recall.terms import fold, hashed

BUCKETS = 1 << 15
_MAX_WORDS = 80
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]")
_PRETENDS = re.compile("|".join(PRETENDING))


class Traits(NamedTuple):
    """Of a user's sentence, each in log-odds."""

    # It will still matter in later conversations.
    lasting: float
    # It must hold whatever is asked: a standing instruction, a safety fact or a name.
    always: float
    # It announces that something has changed.
    change: float
    # It says too little without the sentence before it.
    back: float
    # It opens a role-play; ends one; or only supposes something.
    play: float
    stop: float
    suppose: float
    # It is a mere greeting or acknowledgement; or it only asks.
    polite: float
    asks: float


class Intent(NamedTuple):
    """What a query is after, as probabilities that sum to 1."""

    # To go on from last time; what was said at some time; what was said first. None of them names a subject.
    resume: float
    period: float
    start: float
    # What the assistant said; the whole history of a subject; one fact that the user told.
    assistant: float
    whole: float
    fact: float
    # A task whose result depends on who asks; and one whose result does not.
    advice: float
    general: float
    # It makes sense only with the turn before; it is a pleasantry; it tells news.
    followup: float
    polite: float
    tell: float


def features_of(text: str, words: Sequence[str]) -> list[int]:
    """The buckets of its words, their pairs, their starts and ends, and its shape."""
    if len(words) > _MAX_WORDS:
        words = [*words[: _MAX_WORDS // 2], *words[-_MAX_WORDS // 2 :]]
    words = ["0" if word[0].isdigit() else word for word in words]
    last = text.rstrip()[-1:]
    features = {f"[{len(words).bit_length()} long]", "[no mark]" if last.isalnum() else f"[{last}]", *words}
    features.update(map(" ".join, pairwise(["^", *words, "$"])))
    features.update(part for word in words if len(word) > 4 for part in (f"{word[:4]}-", f"-{word[-3:]}"))
    if has_name(text):
        features.add("[name]")
    if _PRETENDS.search(fold(text[:400])):
        features.update(f"[pretends {number}]" for number in range(3))  # So that it weighs as three words do.
    if not POINTERS.isdisjoint(words[:2]):
        features.add("[points back]")
    return sorted(code % BUCKETS for code in hashed(features))


def has_name(text: str) -> bool:
    return _NAME.search(text) is not None


def traits_of(text: str, words: Sequence[str]) -> Traits:
    return Traits(*_log_odds("traits", features_of(text, words)).tolist())


def intent_of(text: str, words: Sequence[str]) -> Intent:
    odds = np.exp(_log_odds("intents", features_of(text, words)))
    return Intent(*(odds / odds.sum()).tolist())


def _log_odds(model: str, features: list[int]) -> NDArray[Any]:
    weights, bias = _model(model)
    log_odds: NDArray[Any] = weights.take(features, axis=0).sum(axis=0) / math.sqrt(len(features)) + bias
    return log_odds


@functools.cache
def _model(name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    arrays = fitted_arrays(name)
    return np.ascontiguousarray(arrays["weights"] * arrays["step"]), arrays["bias"]


def fitted_arrays(name: str) -> dict[str, NDArray[Any]]:
    with resources.files("conversational.recall").joinpath("fitted", f"{name}.npz").open("rb") as file:
        return dict(np.load(file))
