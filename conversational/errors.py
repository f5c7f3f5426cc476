"""Every error the library raises. None holds message text, a key or a password."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

# How the entries of `Recall.errors` begin that no retry would mend, and that therefore never raise.
STILL_EMBEDDING, NOT_READABLE = "Vectors are still being made.", "Some stored data cannot be read:"
_MOST_CAUSES = 5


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
    return [error for error in errors if not error.startswith((STILL_EMBEDDING, NOT_READABLE))]


def with_frames(error: BaseException) -> str:
    """`describe`, and where the error and its causes were raised. No source line is shown: it could hold text."""
    lines = [describe(error)]
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        if cause is not error:
            lines.append(f"caused by {type(cause).__name__}")
        for frame, number in traceback.walk_tb(cause.__traceback__):
            lines.append(f'  File "{frame.f_code.co_filename}", line {number}, in {frame.f_code.co_name}')
        cause = cause.__cause__
    return "\n".join(lines)


def unsupported_langgraph() -> ConversationalError:
    return ConversationalError(
        "with_memory relies on private parts of LangGraph and LangChain, which the installed versions have changed. "
        "Use MemoryMiddleware, or the MemoryRecall and MemoryStore nodes, which need only the public API; "
        "or upgrade conversational."
    )
