"""What is measured once for each embedder, in the background: where its cosines lie, and its judge."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from conversational.errors import EmbeddingError, StorageError
from conversational.memory.embedding.batches import Batcher
from conversational.memory.embedding.identity import Identity, probe_of
from conversational.memory.shelf import Shelf, Space
from conversational.recall.columns import Vectors
from conversational.recall.judge import Judge, judge_of, packaged_examples, recommended_model
from conversational.recall.scale import CALIBRATION_PAIRS, Scale

_EXAMPLES_A_STEP = 64


class Calibration:
    """A recommended embedder's judge comes with the library. The rest is kept among the storage's settings."""

    def __init__(self, shelf: Shelf, identity: Identity, batcher: Batcher, related_cosine: float | None) -> None:
        self._shelf, self._identity, self._batcher = shelf, identity, batcher
        self._given = None if related_cosine is None else Scale(related_cosine)
        self._scales: dict[str, Scale] = {}
        self._judges: dict[str, Judge | None] = {}
        # The examples that have been sent, so that a fit that fails halfway goes on from there.
        self._examples: dict[str, Vectors | EmbeddingError] = {}
        self._hopeless: set[str] = set()

    def scale(self, space: Space) -> Scale | None:
        """None until `measure_scale` has run, here or in an earlier process."""
        if self._given or model_of(space) == "local":
            return self._given or Scale()
        if space.id not in self._scales and (stored := self._shelf.setting(f"scale:{space.id}")):
            self._scales[space.id] = Scale(*json.loads(stored))
        return self._scales.get(space.id)

    def measure_scale(self, space: Space) -> Iterator[None]:
        """This embeds a few pairs of texts. Those that the embedder refuses are done without."""
        if self.scale(space) is None:
            queries, texts = zip(*CALIBRATION_PAIRS, strict=True)
            if self._identity.is_symmetric():
                made = self._batcher.embed([*queries, *texts])
            else:
                made = [*self._identity.embedder.embed(queries, query=True), *self._batcher.embed(texts)]
            pairs = [
                pair for pair in zip(made[: len(queries)], made[len(queries) :], strict=True) if _fit(space, *pair)
            ]
            self._scales[space.id] = Scale.calibrate(*np.array(pairs).swapaxes(0, 1)) if len(pairs) > 3 else Scale()
            if len(pairs) > 3:
                self._keep(f"scale:{space.id}", json.dumps(self._scales[space.id]))
            yield

    def judge(self, space: Space) -> Judge | None:
        """None until `fit_judge` has run, here or in an earlier process."""
        if space.id not in self._judges:
            model = model_of(space)
            self._judges[space.id] = judge_of(model) if model else self._stored_judge(space)
        return self._judges[space.id]

    def fit_judge(self, space: Space) -> Iterator[None]:
        """This embeds some 2,500 short examples, a few in each step, and does without any that are refused."""
        if space.id in self._hopeless:
            return
        if (judge := self._stored_judge(space)) is None:
            examples = packaged_examples()
            texts = [text for text in examples.texts() if text not in self._examples]
            for start in range(0, len(texts), _EXAMPLES_A_STEP):
                step = texts[start : start + _EXAMPLES_A_STEP]
                self._examples.update(zip(step, self._batcher.embed(step), strict=True))
                yield
            made, self._examples = self._examples, {}
            vectors = {
                text: vector for text, vector in made.items() if isinstance(vector, np.ndarray) and _fit(space, vector)
            }
            if 2 * len(vectors) < len(made):
                self._hopeless.add(space.id)
                return
            judge = Judge.fit(examples, vectors)
            self._keep(f"judge-2:{space.id}", judge.dumps())
        self._judges[space.id] = judge

    def _stored_judge(self, space: Space) -> Judge | None:
        stored = self._shelf.setting(f"judge-2:{space.id}")
        return Judge.loads(stored) if stored else None

    def _keep(self, key: str, value: str) -> None:
        with suppress(StorageError):  # The next process measures again.
            self._shelf.setting(key, value)


@functools.lru_cache(16)
def model_of(space: Space) -> str | None:
    """The recommended model that made a space, also if it came from a folder or through LangChain."""
    if space.probe is None:
        return "local" if space.embedder == "local" else None
    return recommended_model(probe_of(space))


def _fit(space: Space, *vectors: Vectors | EmbeddingError) -> bool:
    return all(isinstance(vector, np.ndarray) and len(vector) == space.dimensions for vector in vectors)
