"""Read lastingness and topics off any embedder's vectors, with linear maps fitted on the examples in this folder."""

from __future__ import annotations

import base64
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import numpy as np

from conversational.recall.columns import Scores, Vectors
from conversational.recall.statements.topics import TOPICS

# The columns of `Judge.of_statements`. One for each topic follows them.
LASTING, ESSENTIAL, FIRST_TOPIC = 0, 1, 2

_RIDGE = 2.0
_KINDS_OF_NEED = 96
# The share of the variance that a good sentence model explains, on examples left out of the fit.
_GOOD_FIT = 0.4


class Example(NamedTuple):
    """A model-written sentence. `level` is 0 (passing), 1 (lasting), 2 (essential), or R for a request.

    A request may have a `fact`: something that the user said earlier, and that its answer depends on.
    """

    level: str
    topics: list[str]
    text: str
    fact: str = ""


@dataclass(frozen=True)
class Judge:
    """Linear maps for one embedder. One that takes a vector has its bias in its last row.

    `trust` runs from 0, for vectors that tell nothing of meaning, to 1. The words decide the rest.
    """

    trust: float
    statement_weights: Vectors
    request_weights: Vectors
    # From a request to the kind of fact that it needs, as the product of two narrow matrices.
    request_to_need: Vectors
    need_to_fact: Vectors

    @classmethod
    def fit(
        cls,
        embed: Callable[[Sequence[str]], Vectors],
        statements: Sequence[Example] = (),
        requests: Sequence[Example] = (),
    ) -> Judge:
        statements = statements or read_examples(_resource("statements.tsv"))
        requests = requests or read_examples(_resource("requests.tsv"))
        targets = [[example.level != "0", example.level == "2", *_topic_flags(example)] for example in statements]
        statement_weights, explained = _ridge(embed([example.text for example in statements]), np.array(targets))
        asked = embed([example.text for example in requests])
        request_weights, _ = _ridge(asked, np.array([_topic_flags(example) for example in requests]))

        facts = embed([example.fact for example in requests if example.fact])
        facts = facts - facts.mean(axis=0)
        axes = np.linalg.svd(facts, full_matrices=False)[2][:_KINDS_OF_NEED]
        to_need, _ = _ridge(asked[[bool(example.fact) for example in requests]], facts @ axes.T)
        spread = max(float((facts**2).sum(axis=1).mean()), 1e-3)
        return cls(
            float(np.clip(explained / _GOOD_FIT, 0, 1)), statement_weights, request_weights, to_need, axes / spread
        )

    def of_statements(self, vectors: Vectors) -> Vectors:
        """For each statement, how likely it is to last, to be essential, and to be about each topic."""
        return _apply(self.statement_weights, vectors).clip(0, 1)

    def topics_needed(self, request: Vectors) -> Vectors:
        """How much a request's answer depends on each topic."""
        needs: Vectors = _apply(self.request_weights, request[None])[0].clip(0, 1)
        return needs

    def facts_needed(self, request: Vectors) -> Vectors:
        """The direction in which the facts lie that such a request depends on: allergies, for a recipe."""
        direction: Vectors = np.einsum("k,kd->d", _apply(self.request_to_need, request[None])[0], self.need_to_fact)
        return direction

    def dumps(self) -> str:
        maps = [self.statement_weights, self.request_weights, self.request_to_need, self.need_to_fact]
        packed = [[len(rows), base64.b64encode(rows.astype("<f2").tobytes()).decode()] for rows in maps]
        return json.dumps({"trust": round(self.trust, 3), "maps": packed})

    @classmethod
    def loads(cls, text: str) -> Judge:
        fields = json.loads(text)
        maps = [np.frombuffer(base64.b64decode(data), "<f2").reshape(rows, -1) for rows, data in fields["maps"]]
        return cls(fields["trust"], *(rows.astype(np.float32) for rows in maps))


@functools.cache
def default_judge() -> Judge:
    """The default embedder's, fitted ahead of time by benchmarks/fit_judge.py."""
    return Judge.loads(_resource("default_judge.json"))


def is_default_probe(vector: Vectors) -> bool:
    """Whether this is the vector that the default embedder gives the sentence by which embedders are told apart."""
    known = np.frombuffer(base64.b64decode(_resource("default_probe.txt")), "<f4")
    return known.shape == vector.shape and float(known @ vector) > 0.99


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def read_examples(table: str) -> list[Example]:
    rows = (line.split("\t") for line in table.splitlines() if not line.startswith("#"))
    return [Example(level, topics.split(","), *texts) for level, topics, *texts in rows]


def _topic_flags(example: Example) -> list[bool]:
    return [topic in example.topics for topic in TOPICS]


def _apply(weights: Vectors, vectors: Vectors) -> Vectors:
    scores: Vectors = np.einsum("nd,dk->nk", vectors, weights[:-1]) + weights[-1]
    return scores


def _ridge(vectors: Vectors, targets: Scores) -> tuple[Vectors, float]:
    """Return the weights, and how much of the first target's variance they explain when each example is left out."""
    mean, bias = vectors.mean(axis=0), targets.mean(axis=0)
    inputs, outputs = (vectors - mean).astype(np.float64), targets - bias
    # Some models' vectors all lie close together, so the penalty follows their spread.
    penalty = _RIDGE * max(float((inputs**2).sum(axis=1).mean()), 1e-6)
    left, singular, right = np.linalg.svd(inputs, full_matrices=False)
    weights = right.T @ ((singular / (singular**2 + penalty))[:, None] * (left.T @ outputs))
    leverage = left**2 @ (singular**2 / (singular**2 + penalty))
    errors = (outputs[:, 0] - inputs @ weights[:, 0]) / (1 - leverage)
    explained = 1 - float((errors**2).mean() / outputs[:, 0].var())
    return np.vstack([weights, bias - mean @ weights]).astype(np.float32), explained
