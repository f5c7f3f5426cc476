"""What one embedder's vectors add to the words: whether a sentence lasts, and which facts a request needs.

A judge comes fitted for the two recommended models. For any other, `Judge.fit` makes one from the examples here.
"""

from __future__ import annotations

import base64
import functools
import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Scores, Vectors, products
from conversational.recall.wording import fitted_arrays

# The traits that a judge has a say in, in the order of its rows.
JUDGED = ("lasting", "always", "change")
RECOMMENDED = ("local", "multilingual")

_SENTENCE_RIDGE, _NEED_RIDGE = 2.0, 10.0
_KINDS_OF_NEED = 128
# How far a good sentence model puts an unseen request's fact above the others, in standard deviations.
_GOOD_MARGIN = 1.5
_SAME_MODEL_COSINE = 0.99


class Example(NamedTuple):
    """A model-written sentence, with a label and the words' log-odds for each of `JUDGED`.

    The log-odds are from a fit that has not seen it. A label is NaN where it is not known.
    """

    text: str
    labels: Sequence[float]
    by_words: Sequence[float]


class Examples(NamedTuple):
    """Labelled sentences, and pairs of a request and the earlier remark that it needs."""

    sentences: Sequence[Example]
    needs: Sequence[tuple[str, str]]

    def texts(self) -> list[str]:
        texts = [example.text for example in self.sentences] + [text for pair in self.needs for text in pair]
        return list(dict.fromkeys(texts))


@dataclass(frozen=True)
class Judge:
    """Linear maps over one embedder's vectors."""

    # A trait's log-odds are `word_weights` times those of the words, plus `directions` times the vector, plus `biases`.
    word_weights: Scores
    directions: Scores
    biases: Scores
    # From a request to the kind of fact that it needs, as the product of two narrow matrices.
    usual_request: Scores
    request_to_need: Scores
    need_to_fact: Scores
    # From 0, for vectors that tell nothing of what a request needs, to 1.
    trust: Scores

    def log_odds(self, by_words: Scores, vectors: NDArray[Any]) -> Scores:
        """A row for each of `JUDGED`, with a column for each sentence."""
        judged: Scores = self.word_weights[:, None] * by_words + products(vectors, self.directions)
        judged += self.biases[:, None]
        return judged

    def needed_by(self, request: Vectors) -> Vectors:
        """The direction in which the facts lie that a request depends on: allergies, for a recipe."""
        need = np.einsum("...d,dk->...k", request - self.usual_request, self.request_to_need)
        direction: Vectors = np.einsum("...k,kd->...d", need, self.need_to_fact)
        return direction

    @classmethod
    def fit(cls, examples: Examples, vector_of: Mapping[str, Vectors]) -> Judge:
        """Examples that have no vector are passed over."""
        sentences = [example for example in examples.sentences if example.text in vector_of]
        texts, labels, by_words = map(list, zip(*sentences, strict=True))
        vectors = np.array([vector_of[text] for text in texts], np.float64)
        traits = [
            _fit_trait(vectors, *columns) for columns in zip(np.array(labels).T, np.array(by_words).T, strict=True)
        ]
        pairs = np.array([[vector_of[a], vector_of[b]] for a, b in examples.needs if a in vector_of and b in vector_of])
        parts = [*zip(*traits, strict=True), *_fit_needs(pairs[:, 0], pairs[:, 1])]
        return cls(*(np.array(part, np.float16).astype(np.float32) for part in parts))

    def arrays(self) -> dict[str, Any]:
        return {name: array.astype(np.float16) for name, array in asdict(self).items()}

    def dumps(self) -> str:
        np.savez(file := io.BytesIO(), **self.arrays())
        return base64.b64encode(file.getvalue()).decode()

    @classmethod
    def loads(cls, text: str) -> Judge:
        return cls.of(np.load(io.BytesIO(base64.b64decode(text))))

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> Judge:
        return cls(**{name: arrays[name].astype(np.float32) for name in cls.__dataclass_fields__})


def recommended_model(probe: Vectors) -> str | None:
    """Which of `RECOMMENDED` gives this vector for the sentence by which embedders are told apart."""
    for name in RECOMMENDED:
        known = _fitted(name)["probe"]
        if known.shape == probe.shape and float(known @ probe) > _SAME_MODEL_COSINE:
            return name
    return None


@functools.cache
def judge_of(model: str) -> Judge:
    return Judge.of(_fitted(model))


@functools.cache
def _fitted(model: str) -> dict[str, NDArray[Any]]:
    return fitted_arrays(model)


def packaged_examples() -> Examples:
    """A share of benchmarks/examples, which benchmarks/fit_judge.py has drawn."""
    lines = resources.files("conversational.recall").joinpath("fitted", "examples.tsv").read_text("utf-8").splitlines()
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    numbers = {row[0]: [float(value) for value in row[1:]] for row in rows if len(row) > 2}
    sentences = [Example(text, values[: len(JUDGED)], values[len(JUDGED) :]) for text, values in numbers.items()]
    return Examples(sentences, [(row[0], row[1]) for row in rows if len(row) == 2])


def _fit_trait(vectors: Scores, labels: Scores, by_words: Scores) -> tuple[float, Scores, float]:
    """A ridge regression on the vectors, weighed against the words by how well each does on what it has not seen."""
    known = ~np.isnan(labels)
    vectors, labels, by_words = vectors[known], labels[known], by_words[known]
    mean = vectors.mean(axis=0)
    inputs, outputs = vectors - mean, labels - labels.mean()
    solver = _ridge_solver(inputs, _SENTENCE_RIDGE)
    direction, leverage = solver @ outputs, np.einsum("nd,dn->n", inputs, solver)
    left_out = (inputs @ direction - leverage * outputs) / (1 - leverage)

    evidence, weights = np.stack([by_words, left_out, np.ones(len(labels))], axis=1), np.zeros(3)
    for _ in range(20):  # Newton's method, for a logistic regression.
        chances = 1 / (1 + np.exp(-evidence @ weights))
        curvature = (evidence.T * chances * (1 - chances)) @ evidence + 0.01 * np.eye(3)
        weights -= np.linalg.solve(curvature, evidence.T @ (chances - labels) + 0.01 * weights)
    return weights[0], weights[1] * direction, weights[2] - weights[1] * mean @ direction


def _fit_needs(requests: Scores, facts: Scores) -> tuple[Scores, Scores, Scores, float]:
    usual = requests.mean(axis=0)
    requests, facts = requests - usual, facts - facts.mean(axis=0)
    axes = np.linalg.svd(facts, full_matrices=False)[2][:_KINDS_OF_NEED]
    needs = facts @ axes.T

    unseen = np.arange(len(requests)) % 10 == 0
    guesses = requests[unseen] @ (_ridge_solver(requests[~unseen], _NEED_RIDGE) @ needs[~unseen]) @ needs[unseen].T
    margin = np.mean((guesses.diagonal() - guesses.mean(axis=1)) / (guesses.std(axis=1) + 1e-9))
    return usual, _ridge_solver(requests, _NEED_RIDGE) @ needs, axes, float(np.clip(margin / _GOOD_MARGIN, 0, 1))


def _ridge_solver(inputs: Scores, ridge: float) -> Scores:
    """The matrix that takes outputs to weights. The penalty follows how far apart a model's vectors lie."""
    penalty = ridge * max(float((inputs**2).sum(axis=1).mean()), 1e-6)
    return np.linalg.solve(inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T)
