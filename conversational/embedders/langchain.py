"""Any LangChain `Embeddings`."""

from __future__ import annotations

from collections.abc import Sequence

from langchain_core.embeddings import Embeddings

from conversational.embedders.base import Embedder


class LangChainEmbedder(Embedder):
    symmetric = None

    def __init__(self, embeddings: Embeddings) -> None:
        self._embeddings = embeddings
        self.name = type(embeddings).__name__

    def _embed(self, texts: Sequence[str], query: bool) -> list[list[float]]:
        if query:
            return [self._embeddings.embed_query(text) for text in texts]
        return self._embeddings.embed_documents(list(texts))
