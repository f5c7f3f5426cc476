"""Short- and long-term memory for any LangGraph agent, in one call.

The names here, and those in `conversational.testing`, are the public interface. Each is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conversational.backends.base import Backend, VectorStorage
    from conversational.comparing.scoring import compare
    from conversational.embedders.langchain import local_embeddings
    from conversational.errors import (
        ConversationalError,
        EmbedderMismatchError,
        EmbeddingError,
        InvalidInputError,
        MemoryRecallError,
        MemoryStoreError,
        SessionIdRequiredError,
        SessionOwnerError,
        StorageError,
    )
    from conversational.graph.middleware import MemoryMiddleware
    from conversational.graph.nodes import MemoryRecall, MemoryStore
    from conversational.graph.templates import recall_prompt
    from conversational.graph.tools import memory_tools
    from conversational.graph.turn import current_recall
    from conversational.graph.wrap.graph import with_memory
    from conversational.memory.memory import Memory, SimpleMemory
    from conversational.memory.vector_memory import VectorMemory
    from conversational.records import Hit, Note, Pin, Recall, Record, Session, Turn
    from conversational.settings import load_options

_MODULES = {
    "backends.base": "Backend VectorStorage",
    "comparing.scoring": "compare",
    "embedders.langchain": "local_embeddings",
    "errors": "ConversationalError EmbedderMismatchError EmbeddingError InvalidInputError MemoryRecallError "
    "MemoryStoreError SessionIdRequiredError SessionOwnerError StorageError",
    "graph.middleware": "MemoryMiddleware",
    "graph.nodes": "MemoryRecall MemoryStore",
    "graph.templates": "recall_prompt",
    "graph.tools": "memory_tools",
    "graph.turn": "current_recall",
    "graph.wrap.graph": "with_memory",
    "memory.memory": "Memory SimpleMemory",
    "memory.vector_memory": "VectorMemory",
    "records": "Hit Note Pin Recall Record Session Turn",
    "settings": "load_options",
}

__all__ = [
    "Backend",
    "ConversationalError",
    "EmbedderMismatchError",
    "EmbeddingError",
    "Hit",
    "InvalidInputError",
    "Memory",
    "MemoryMiddleware",
    "MemoryRecall",
    "MemoryRecallError",
    "MemoryStore",
    "MemoryStoreError",
    "Note",
    "Pin",
    "Recall",
    "Record",
    "Session",
    "SessionIdRequiredError",
    "SessionOwnerError",
    "SimpleMemory",
    "StorageError",
    "Turn",
    "VectorMemory",
    "VectorStorage",
    "compare",
    "current_recall",
    "load_options",
    "local_embeddings",
    "memory_tools",
    "recall_prompt",
    "with_memory",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return import_module("conversational.testing")
        if name == "__version__":
            return import_module("importlib.metadata").version("conversational")
        for module, names in _MODULES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(f"conversational.{module}"), name))
        raise AttributeError(f"module 'conversational' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
