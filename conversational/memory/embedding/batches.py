"""Send texts to an embedder in requests that it accepts, and that do not keep it busy for long."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from conversational.embedders.base import Embedder
from conversational.errors import EmbeddingError, RateLimitedError, StorageError
from conversational.recall.columns import Vectors

_MAX_INPUTS = 500
# A limit on inputs is tested once at once, since passing errors look like one, and then after so many requests.
_REQUESTS_BETWEEN_TESTS = 200
_LEAST_SLICE_CHARS = 2000
_SLICE_SECONDS = 0.06


class Batcher:
    """Learns the embedder's limit on inputs, and how much text it does in a moment."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder, self.is_stopped = embedder, False
        # So many inputs have passed, and so many have failed. The latter are tried again after `_until_test` requests.
        self._passing, self._failing, self._until_test = _MAX_INPUTS, _MAX_INPUTS, 0
        self._quickest = math.inf
        self._slice_chars = _LEAST_SLICE_CHARS

    def batch_chars(self, *, is_shared: bool) -> int:
        """How much to embed at a time. It is less while others may be waiting."""
        return self._slice_chars if is_shared else self._embedder.batch_chars

    def embed(self, texts: Sequence[str]) -> list[Vectors | EmbeddingError]:
        """A vector for each text, or the error if the embedder refuses that one. Raises if it fails for any text.

        A request that fails is halved until it passes, or is down to the text that is at fault.
        """
        results: list[Vectors | EmbeddingError] = []
        is_test = self._passing < self._failing <= len(texts) and self._until_test <= 0
        size, failed, is_retry, found_fault = self._failing if is_test else self._passing, 0, False, False
        while len(results) < len(texts):
            request = texts[len(results) : len(results) + size]
            try:
                results += list(self._request(request))
            except RateLimitedError:
                raise
            except EmbeddingError as error:
                if not failed:
                    self._request(["ping"])  # If this fails too, the embedder is down.
                failed = len(request)
                if len(request) > 1:
                    size = -(-len(request) // 2)
                elif is_retry:
                    results.append(error)
                    size, failed, is_retry, found_fault = self._passing, 0, False, True
                else:
                    is_retry = True
            else:
                is_retry = False
        if failed > 1 and not found_fault:
            self._passing, self._failing, self._until_test = size, failed, _REQUESTS_BETWEEN_TESTS if is_test else 0
        elif is_test and not failed:
            self._passing = self._failing = _MAX_INPUTS
        return results

    def _request(self, texts: Sequence[str]) -> Vectors:
        if self.is_stopped:
            raise StorageError("The memory was closed.")
        started, self._until_test = time.monotonic(), self._until_test - 1
        vectors = self._embedder.embed(texts)
        self._adjust_slice(sum(map(len, texts)), time.monotonic() - started)
        return vectors

    def _adjust_slice(self, chars: int, seconds: float) -> None:
        """A remote embedder takes about as long for one text as for many, so its slices grow."""
        self._quickest = min(self._quickest, seconds)
        if chars >= self._slice_chars // 2:
            fitting = chars * max(_SLICE_SECONDS, 2 * self._quickest) / max(seconds, 1e-6)
            self._slice_chars = int(min(max(fitting, _LEAST_SLICE_CHARS), 4 * chars, self._embedder.batch_chars))
