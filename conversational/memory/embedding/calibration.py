"""What is measured once for each embedder: where its cosines lie, and how its vectors judge statements."""

from __future__ import annotations

import json
from contextlib import suppress

import numpy as np

from conversational.errors import StorageError
from conversational.memory.embedding.batches import Batcher
from conversational.memory.embedding.identity import Space, Spaces
from conversational.recall.scale import CALIBRATION_PAIRS, Scale
from conversational.recall.statements.judge import Judge, default_judge, is_default_probe


class Calibration:
    """The default embedder's comes with the library. Another's is kept among the storage's settings."""

    def __init__(self, spaces: Spaces, batcher: Batcher, related_cosine: float | None) -> None:
        self._spaces, self._batcher = spaces, batcher
        self._given = None if related_cosine is None else Scale(related_cosine)
        self._scales: dict[str, Scale] = {}
        self._judges: dict[str, Judge | None] = {}

    def scale(self, space: Space) -> Scale:
        """The first call for an embedder embeds a few pairs of texts."""
        if self._given:
            return self._given
        if space.id not in self._scales:
            if _is_default_model(space):
                self._scales[space.id] = Scale()
            elif stored := self._spaces.storage.setting(f"scale:{space.id}"):
                self._scales[space.id] = Scale(*json.loads(stored))
            else:
                self._scales[space.id] = self._measure()
                self._keep(f"scale:{space.id}", json.dumps(self._scales[space.id]))
        return self._scales[space.id]

    def judge(self, space: Space) -> Judge | None:
        """None until `fit_judge` has run, here or in an earlier process."""
        if space.id not in self._judges:
            self._judges[space.id] = default_judge() if _is_default_model(space) else self._stored_judge(space)
        return self._judges[space.id]

    def fit_judge(self, space: Space) -> None:
        """This embeds some 2,300 short examples, so it is for the background."""
        judge = self._stored_judge(space)
        if judge is None:
            fitted = Judge.fit(lambda texts: self._spaces.stacked(space, self._batcher.embed_all(texts))).dumps()
            self._keep(f"judge:{space.id}", fitted)
            judge = Judge.loads(fitted)
        self._judges[space.id] = judge

    def _stored_judge(self, space: Space) -> Judge | None:
        stored = self._spaces.storage.setting(f"judge:{space.id}")
        return Judge.loads(stored) if stored else None

    def _measure(self) -> Scale:
        queries, texts = zip(*CALIBRATION_PAIRS, strict=True)
        embedder = self._spaces.embedder
        if self._spaces.is_symmetric():
            return Scale.calibrate(*np.split(embedder.embed([*queries, *texts]), 2))
        return Scale.calibrate(embedder.embed(queries, query=True), embedder.embed(texts))

    def _keep(self, key: str, value: str) -> None:
        with suppress(StorageError):  # A read-only memory measures again in each process.
            self._spaces.storage.setting(key, value)


def _is_default_model(space: Space) -> bool:
    """Also when it comes from a folder, or through LangChain."""
    return space.embedder == "local" if space.probe is None else is_default_probe(space.probe_vector)
