"""Text to vectors. Each provider's library is imported on first use."""

from __future__ import annotations

from langchain_core.embeddings import Embeddings

from conversational.embedders.base import Embedder
from conversational.embedders.langchain import LangChainEmbedder
from conversational.embedders.local import LocalEmbedder
from conversational.embedders.openai import OpenAIEmbedder
from conversational.errors import InvalidInputError


def open_embedder(choice: str | Embeddings | None) -> Embedder | None:
    if choice is None:
        return None
    if isinstance(choice, str):
        provider, _, model = choice.strip().partition(":")
        if provider.lower() == "local":
            return LocalEmbedder(model)
        if choice.strip().lower() == "multilingual":
            return LocalEmbedder("multilingual")
        if provider.lower() == "openai":
            return OpenAIEmbedder(model)
    elif hasattr(choice, "embed_documents") and hasattr(choice, "embed_query") and not isinstance(choice, type):
        return LangChainEmbedder(choice)
    raise InvalidInputError(
        "embedder must be 'local', 'multilingual', 'local:<hub id or folder>', 'openai', 'openai:<model>', "
        "a LangChain Embeddings instance, or None for keywords only."
    )
