"""Every error the library raises. None holds message text, a key or a password."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

# How the one entry of `Recall.errors` begins that is no failure, and so never raises.
STILL_EMBEDDING = "Vectors are still being made."


class ConversationalError(Exception):
    """The base of all the library's errors."""


class InvalidInputError(ConversationalError, ValueError):
    """An option, an id, a message or a file cannot be used. Nothing was changed."""


class SessionIdRequiredError(InvalidInputError):
    """A turn came with no session."""


class SessionOwnerError(ConversationalError):
    """The session belongs to another user than the one given."""


class EmbedderMismatchError(ConversationalError):
    """The stored vectors were made by another embedder."""


class EmbeddingError(ConversationalError):
    """The embedder could not be loaded, or did not answer."""


class RateLimitedError(EmbeddingError):
    """The embedder's server wants fewer requests. `retry_after` is the pause that it asked for, in seconds."""

    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class StorageError(ConversationalError):
    """The log or the index could not be opened, read or written."""


class MemoryRecallError(ConversationalError):
    """Recall failed, and `fail_on_recall_error` is set."""


class MemoryStoreError(ConversationalError):
    """A turn was not stored, and `fail_on_store_error` is set. `.messages` holds the turn."""

    def __init__(self, reason: str, messages: Sequence[BaseMessage] = ()) -> None:
        super().__init__(reason)
        self.messages = list(messages)


def describe(error: BaseException) -> str:
    """Name an error for a log or a report. Other libraries' messages can quote text or keys, so only ours are shown."""
    name = type(error).__name__
    return f"{name}: {error}" if isinstance(error, ConversationalError) else name


def failures(errors: Sequence[str]) -> list[str]:
    """Those of a recall's errors that `fail_on_recall_error` raises for."""
    return [error for error in errors if not error.startswith(STILL_EMBEDDING)]
