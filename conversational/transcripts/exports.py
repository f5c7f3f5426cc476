"""The table of other programs' exports: how each is recognised, and what reads it as plain messages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from conversational.errors import InvalidInputError
from conversational.transcripts import chat_apps, claude_code, gemini
from conversational.transcripts.fields import ROLES, Fields, Warn

_NOT_SPEECH = ("system", "developer", "tool", "function", "function_call", "observation")


class Export(NamedTuple):
    """`fits` is given each of a file's objects. `read` is given each too, or all together if it `reads_whole_file`."""

    name: str
    fits: Callable[[Fields], bool]
    read: Callable[[Any, Warn], Iterator[Fields]]
    reads_whole_file: bool = False

    def messages(self, given: Fields | list[Fields], warn: Warn) -> list[Fields]:
        try:
            return [message for message in self.read(given, warn) if _is_wanted(message, warn)]
        except (LookupError, TypeError, AttributeError):
            raise InvalidInputError(
                f"This is {self.name}, but a message in it is damaged. Remove that conversation, or export again."
            ) from None


EXPORTS = (
    Export("ChatGPT's export", chat_apps.is_chatgpt, chat_apps.read_chatgpt),
    Export("Claude's export", chat_apps.is_claude, chat_apps.read_claude),
    Export("LibreChat's export", chat_apps.is_librechat, chat_apps.read_librechat),
    Export("ShareGPT", chat_apps.is_sharegpt, chat_apps.read_sharegpt),
    Export("Gemini's Takeout as JSON", gemini.fits, gemini.read, reads_whole_file=True),
    Export("a session log of Claude Code", claude_code.fits, claude_code.read, reads_whole_file=True),
)
FORMATS_READ = (
    "The formats that are read are: a dump, OpenAI's or LangChain's messages as JSON or JSON Lines, "
    f"{', '.join(export.name for export in EXPORTS)}."
)


def _is_wanted(message: Fields, warn: Warn) -> bool:
    if "action" in message:
        return True
    role = str(message["role"]).strip().lower()
    message["role"] = role = ROLES.get(role, role)
    if not message["content"].strip() or role in _NOT_SPEECH:
        return False
    if role not in ("user", "assistant"):
        warn(f"a message whose role, {role[:30]!r}, is neither user nor assistant")
    return role in ("user", "assistant")
