"""Send texts to an embedder in requests that it accepts, and that do not keep it busy for long."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from conversational.embedders.base import Embedder
from conversational.errors import EmbeddingError, RateLimitedError, StorageError
from conversational.recall.columns import Vectors

_MAX_INPUTS = 500
_LEAST_SLICE_CHARS = 2000
_SLICE_SECONDS = 0.06


class Batcher:
    """Learns the embedder's limit on inputs, and how much text it does in a moment."""

    def __init__(self, embedder: Embedder, is_stopped: Callable[[], bool]) -> None:
        self._embedder, self._is_stopped = embedder, is_stopped
        self._max_inputs = _MAX_INPUTS
        self._quickest = math.inf
        # How much to embed at a time while others may be waiting.
        self.slice_chars = _LEAST_SLICE_CHARS

    def embed(self, texts: Sequence[str]) -> list[Vectors | EmbeddingError]:
        """A vector for each text, or the error if the embedder refuses that one. Raises if it fails for any text.

        A request that fails twice is halved until it passes, or is down to the text that is at fault.
        """
        results: list[Vectors | EmbeddingError] = []
        size, retried, found_fault = self._max_inputs, False, False
        while len(results) < len(texts):
            request = texts[len(results) : len(results) + size]
            try:
                results += list(self._request(request))
            except RateLimitedError:
                raise
            except EmbeddingError as error:
                if not retried:
                    self._request(["ping"])  # If this fails too, the embedder is down.
                    retried = True
                elif len(request) > 1:
                    size = -(-len(request) // 2)
                else:
                    results.append(error)
                    size, retried, found_fault = self._max_inputs, False, True
        if not found_fault:
            self._max_inputs = size
        return results

    def embed_all(self, texts: Sequence[str]) -> list[Vectors]:
        vectors = []
        for result in self.embed(texts):
            if isinstance(result, EmbeddingError):
                raise result
            vectors.append(result)
        return vectors

    def _request(self, texts: Sequence[str]) -> Vectors:
        if self._is_stopped():
            raise StorageError("The memory was closed.")
        started = time.monotonic()
        vectors = self._embedder.embed(texts)
        self._adjust_slice(sum(map(len, texts)), time.monotonic() - started)
        return vectors

    def _adjust_slice(self, chars: int, seconds: float) -> None:
        """A remote embedder takes about as long for one text as for many, so its slices grow."""
        self._quickest = min(self._quickest, seconds)
        if chars >= self.slice_chars // 2:
            fitting = chars * max(_SLICE_SECONDS, 2 * self._quickest) / max(seconds, 1e-6)
            self.slice_chars = int(min(max(fitting, _LEAST_SLICE_CHARS), 4 * chars, self._embedder.batch_chars))
