"""What every embedder promises."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from conversational.errors import ConversationalError, EmbeddingError, RateLimitedError, describe

Vectors = NDArray[np.float32]

# An embedder that its name does not identify is recognised by its vector of this.
PROBE = "On Tuesday 4 March, the quick brown fox asked where the library was."

_LONGEST_RETRY_SECONDS = 600.0


class Embedder(ABC):
    """One model, behind one call. Subclasses implement `_embed`."""

    name: str
    # Whether the name alone identifies the model. If not, it is recognised by how it embeds a fixed sentence.
    named_exactly = False
    # Whether a text gets one vector as a query and as a document. None means that it has to be tried.
    symmetric: bool | None = True
    # Whether `read_files_as` can change its vectors.
    has_model_files = False
    # How much text to embed between two commits.
    batch_chars = 100_000

    def embed(self, texts: Sequence[str], *, query: bool = False) -> Vectors:
        """Return a unit row for each text, or raise `EmbeddingError`."""
        try:
            vectors = np.asarray(self._embed(texts, query), dtype=np.float32)
        except ConversationalError:
            raise
        except Exception as error:
            if limited := as_rate_limit(self.name, error):
                raise limited from None
            raise EmbeddingError(f"The embedder {self.name} failed with {describe(error)}.") from error
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
            raise EmbeddingError(f"The embedder {self.name} must return one vector of finite numbers for each text.")
        return unit(vectors)

    def read_files_as(self, storage_format: int | None) -> None:  # noqa: B027
        """Use a model's own files as the release of that format did, or else in full."""

    @abstractmethod
    def _embed(self, texts: Sequence[str], query: bool) -> ArrayLike: ...


def as_rate_limit(name: str, error: Exception) -> RateLimitedError | None:
    """Providers' clients each have their own error for HTTP 429, and most keep the response on it."""
    response = getattr(error, "response", None)
    statuses = getattr(error, "status_code", None), getattr(response, "status_code", None), getattr(error, "code", None)
    if 429 not in statuses and not re.search("RateLimit|ResourceExhausted|Throttl", type(error).__name__):
        return None
    if getattr(error, "code", None) == "insufficient_quota":  # Waiting does not mend that.
        return None
    asked = str(getattr(response, "headers", {}).get("retry-after", ""))
    return RateLimitedError(
        f"The embedder {name} is over its rate limit. Its work is tried again later; if that lasts, raise the limit.",
        min(float(asked), _LONGEST_RETRY_SECONDS) if re.fullmatch(r"\d+(\.\d+)?", asked) else None,
    )


def unit(vectors: Vectors) -> Vectors:
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))
    scaled: Vectors = vectors / np.maximum(lengths, np.float32(1e-9))[..., None]
    return scaled
