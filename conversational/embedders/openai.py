"""OpenAI's embeddings, or those of any server that `OPENAI_BASE_URL` names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from conversational.concurrency import ForkAware
from conversational.embedders.base import Embedder, as_rate_limit
from conversational.errors import EmbeddingError, InvalidInputError

if TYPE_CHECKING:
    from openai import OpenAI
    from openai.types import CreateEmbeddingResponse

_DEFAULT_MODEL = "text-embedding-3-small"
_MAX_INPUTS = 2048
# A token is at least a byte, so staying under these in bytes stays under the API's limits in tokens.
_MAX_REQUEST_BYTES = 300_000
_MAX_INPUT_BYTES = 8192
_QUERY_SECONDS = 10.0
_DOCUMENT_SECONDS = 30.0


class OpenAIEmbedder(Embedder, ForkAware):
    named_exactly = True
    batch_chars = 250_000

    def __init__(self, model: str) -> None:
        self._model = model or _DEFAULT_MODEL
        self.name = f"openai:{self._model}"
        ForkAware.__init__(self)

    def _start(self) -> None:
        self._client: OpenAI | None = None

    def _embed(self, texts: Sequence[str], query: bool) -> list[list[float]]:
        import openai

        if self._client is None:
            try:
                self._client = openai.OpenAI(api_key=api_key(None), max_retries=0)
            except InvalidInputError as error:
                raise EmbeddingError(str(error)) from None
        vectors = []
        for batch in _requests(texts):
            timeout = _QUERY_SECONDS if query else _DOCUMENT_SECONDS
            try:
                reply = self._create(batch, timeout)
            except openai.OpenAIError as error:
                if limited := as_rate_limit(self.name, error):
                    raise limited from None
                # Its message can quote the key or the input.
                raise EmbeddingError(
                    f"The embedder {self.name} failed with {type(error).__name__}. "
                    "Check OPENAI_API_KEY, OPENAI_BASE_URL and the model's name."
                ) from None
            # Some compatible servers leave `index` out when it is 0.
            vectors += [item.embedding for item in sorted(reply.data, key=lambda item: item.index or 0)]
        return vectors

    def _create(self, texts: list[str], timeout: float) -> CreateEmbeddingResponse:
        """One more try, at once. The client's own would sit out a rate limit's pause, with a turn waiting."""
        import openai

        assert self._client is not None
        try:
            return self._client.embeddings.create(model=self._model, input=texts, timeout=timeout)
        except (openai.APIConnectionError, openai.InternalServerError):
            return self._client.embeddings.create(model=self._model, input=texts, timeout=timeout)


def api_key(base_url: str | None) -> str:
    """The user's key. A server of their own often needs none, though the client insists on one."""
    if key := os.environ.get("OPENAI_API_KEY"):
        return key
    if base_url or os.environ.get("OPENAI_BASE_URL"):
        return "none"
    raise InvalidInputError("There is no OpenAI key. Run: export OPENAI_API_KEY=<your key>")


def _requests(texts: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        data = text.encode()[:_MAX_INPUT_BYTES] or b" "
        if len(batch) == _MAX_INPUTS or size + len(data) > _MAX_REQUEST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(data.decode(errors="ignore"))
        size += len(data)
    yield batch
