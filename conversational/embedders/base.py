"""What every embedder promises."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from conversational.errors import ConversationalError, EmbeddingError, describe

Vectors = NDArray[np.float32]


class Embedder(ABC):
    name: str
    # Whether the name alone identifies the model. If not, it is recognised by how it embeds a fixed sentence.
    named_exactly = False
    # Whether a text gets one vector as a query and as a document. None means that it has to be tried.
    symmetric: bool | None = True
    # The raw cosine that means "related". Measured for the default model; a guess for the others.
    related_cosine = 0.3
    # How much text to embed between two commits.
    batch_chars = 100_000

    def embed(self, texts: Sequence[str], *, query: bool = False) -> Vectors:
        """Return a unit row for each text, or raise `EmbeddingError`."""
        try:
            vectors = np.asarray(self._embed(texts, query), dtype=np.float32)
        except ConversationalError:
            raise
        except Exception as error:
            raise EmbeddingError(f"The embedder {self.name} failed with {describe(error)}.") from error
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
            raise EmbeddingError(f"The embedder {self.name} must return one vector of finite numbers for each text.")
        return unit(vectors)

    @abstractmethod
    def _embed(self, texts: Sequence[str], query: bool) -> ArrayLike: ...


def unit(vectors: Vectors) -> Vectors:
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))
    scaled: Vectors = vectors / np.maximum(lengths, np.float32(1e-9))[..., None]
    return scaled
