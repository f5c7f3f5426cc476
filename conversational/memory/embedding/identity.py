"""Which embedder made the stored vectors. This keeps another embedder's out of their space."""

from __future__ import annotations

import base64
from collections.abc import Collection
from uuid import uuid4

import numpy as np

from conversational.embedders.base import PROBE, Embedder, Vectors
from conversational.errors import EmbedderMismatchError, EmbeddingError
from conversational.memory.shelf import Shelf, Space

_SAME_MODEL_COSINE = 0.99


class Identity:
    """`current` is the stored space, once it is known to be this embedder's."""

    def __init__(self, shelf: Shelf, embedder: Embedder) -> None:
        self._shelf, self.embedder = shelf, embedder
        self.current: Space | None = None
        self._probe: Vectors | None = None

    def confirm(self) -> Space | None:
        """The stored space, or None if there are no vectors yet. Raises if it is another embedder's."""
        space = self._shelf.space()
        if space is not None and space != self.current:
            if not self.is_mine(space) and not self._is_mine_without_model_files(space):
                raise self._mismatch(space)
            if space.probe is not None and len(probe_of(space)) != space.dimensions:
                # One faulty vector set its size, and nothing of the right size could be stored in it.
                space = self.describe(len(probe_of(space)))
                self._shelf.set_setting("embedder", space.dumps())
            self.current = space
        return space

    def require(self, *sizes: int) -> Space:
        """The space for new vectors of these sizes, recorded if they are the first.

        An odd size is checked against the probe's. It takes both to set a space's size, or to dispute it.
        """
        if self.current is None and self.confirm() is None:
            if {*sizes} != {len(self.probe())} and {*sizes} != {len(self.probe(again=True))}:
                raise self._wrong_size()
            self._shelf.setting("embedder", self.describe(sizes[0]).dumps())
            self.confirm()
        assert self.current is not None
        if {*sizes} != {self.current.dimensions} and {*sizes} == {len(self.probe(again=True))}:
            raise self._mismatch(self.current)
        return self.fitting(self.current, sizes)

    def fitting(self, space: Space, sizes: Collection[int]) -> Space:
        if {*sizes} != {space.dimensions}:
            raise self._wrong_size()
        return space

    def describe(self, dimensions: int) -> Space:
        probe = None if self.embedder.named_exactly else base64.b64encode(self.probe().astype("<f4").tobytes()).decode()
        return Space(uuid4().hex[:12], self.embedder.name, dimensions, probe)

    def probe(self, *, again: bool = False) -> Vectors:
        if self._probe is None or again:
            self._probe = self.embedder.embed([PROBE])[0]
        return self._probe

    def is_symmetric(self) -> bool:
        if self.embedder.symmetric is None:
            as_query = self.embedder.embed([PROBE], query=True)[0]
            self.embedder.symmetric = as_query.shape == self.probe().shape and float(as_query @ self.probe()) > 0.9999
        return self.embedder.symmetric

    def is_mine(self, space: Space) -> bool:
        if space.probe is None:
            return space.embedder == self.embedder.name
        return _same_model(probe_of(space), self.probe()) or _same_model(probe_of(space), self.probe(again=True))

    def _is_mine_without_model_files(self, space: Space) -> bool:
        """Earlier releases read fewer of a local model's files. Its vectors go on so until a reindex."""
        for storage_format in (2, 1, None) if self.embedder.has_model_files else ():
            self.embedder.read_files_as(storage_format)
            self._probe = None
            if storage_format and self.is_mine(space):
                return True
        return False

    def _wrong_size(self) -> EmbeddingError:
        return EmbeddingError(
            f"The embedder {self.embedder.name} returned a vector of the wrong size. Check its server."
        )

    def _mismatch(self, space: Space) -> EmbedderMismatchError:
        return EmbedderMismatchError(
            f"This memory's vectors were made by {space.embedder} ({space.dimensions} dimensions), and "
            f"{self.embedder.name} is a different model. Open it with that embedder, or call memory.reindex() "
            "(or run `conversational reindex`) to switch. No text is lost either way."
        )


def probe_of(space: Space) -> Vectors:
    return np.frombuffer(base64.b64decode(space.probe or ""), "<f4")


def _same_model(first: Vectors, second: Vectors) -> bool:
    return first.shape == second.shape and float(first @ second) > _SAME_MODEL_COSINE
