"""Any LangChain `Embeddings` as an embedder, and the local model as a LangChain `Embeddings`."""

from __future__ import annotations

from collections.abc import Sequence

from langchain_core.embeddings import Embeddings

from conversational.embedders.base import Embedder
from conversational.embedders.local import LocalEmbedder
from conversational.inputs import storable


class LangChainEmbedder(Embedder):
    symmetric = None

    def __init__(self, embeddings: Embeddings) -> None:
        self._embeddings = embeddings
        self.name = type(embeddings).__name__

    def _embed(self, texts: Sequence[str], query: bool) -> list[list[float]]:
        if query:
            return [self._embeddings.embed_query(text) for text in texts]
        return self._embeddings.embed_documents(list(texts))


class _LocalEmbeddings(Embeddings):
    def __init__(self, source: str) -> None:
        self._embedder = LocalEmbedder(source)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(self._embedder.embed([storable(text) for text in texts]).tolist()) if texts else []

    def embed_query(self, text: str) -> list[float]:
        return list(self._embedder.embed([storable(text)], query=True)[0].tolist())


def local_embeddings(model: str = "") -> Embeddings:
    """The default local model, or the one that a hub id or a folder names, for use elsewhere, such as in RAG."""
    return _LocalEmbeddings(model)
