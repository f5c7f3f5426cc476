"""A memory's search as a LangChain retriever."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

from conversational.messages import role_of
from conversational.records import Hit


class MemoryRetriever(BaseRetriever):
    """Each hit is a `Document`. Its metadata has the turn's own keys, and ours where they do not clash."""

    search: Callable[[str], list[Hit]]

    def _get_relevant_documents(self, query: str, *, run_manager: Any) -> list[Document]:
        return [_document(hit) for hit in self.search(query)]


def _document(hit: Hit) -> Document:
    about = {
        "session_id": hit.session_id,
        "turn_id": hit.turn_id,
        "role": role_of(hit.message),
        "at": hit.at.isoformat(),
        "similarity": hit.similarity,
    }
    return Document(hit.excerpt, id=hit.message.id, metadata={**about, **hit.metadata})
