"""A streaming chat in the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import openai
from langchain_core.language_models import BaseChatModel

from conversational.display import counted, printable
from conversational.embedders.openai import api_key
from conversational.errors import ConversationalError, InvalidInputError, SessionOwnerError
from conversational.graph.wrap.graph import MemoryGraph, with_memory
from conversational.memory.memory import Memory
from conversational.memory.mentions import forget_mentions

_HELP = """/memory        What the last turn recalled.
/forget        Erase the last turn.
/forget WORDS  Erase the turns that mention these words.
/exit          End the chat, as Ctrl-D does."""
_NO_RECALL = "No turn has been taken since the start, or since something was forgotten."


class ModelError(ConversationalError):
    pass


def note_model(name: str, base_url: str | None) -> BaseChatModel | str:
    """A name with another provider's prefix is LangChain's to open, unless a server is named."""
    is_another_providers = ":" in name and not name.startswith("openai:")
    return (
        name
        if is_another_providers and not (base_url or os.environ.get("OPENAI_BASE_URL"))
        else chat_model(name, base_url)
    )


def chat_model(name: str, base_url: str | None) -> BaseChatModel:
    settings: dict[str, Any] = {"api_key": api_key(base_url), "base_url": base_url or os.environ.get("OPENAI_BASE_URL")}
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=name.removeprefix("openai:"), timeout=120, max_retries=1, **settings)


@contextmanager
def model_errors() -> Iterator[None]:
    try:
        yield
    except openai.OpenAIError as error:  # Its message can quote the key.
        raise ModelError(
            f"The model failed with {type(error).__name__}. Check --model, --base-url and OPENAI_API_KEY."
        ) from None


def run_chat(model: BaseChatModel, memory: Memory, session_id: str, user_id: str | None, *, profile: bool) -> None:
    chat, interactive = with_memory(model, memory, profile=profile), sys.stdin.isatty()
    ids: dict[str, Any] = {"session_id": session_id, "user_id": user_id}
    try:
        memory.recall("hello", **ids)  # Checks the ids, and loads the embedder, up front.
    except SessionOwnerError:
        raise SessionOwnerError(
            "This session belongs to a user. Name them with --user, or use a new --session."
        ) from None
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  Gives input() line editing.
        print(f"{memory.count(session_id):,} messages remembered. /help lists the commands.")
    recalled = _NO_RECALL
    while (line := _read("you> " if interactive else "")) is not None:
        command, _, words = line.partition(" ")
        if command.lower() == "/memory":
            print(recalled)
        elif command.lower() == "/forget":
            print(_forget(memory, words.strip(), session_id, user_id))
            recalled = _NO_RECALL
        elif command.lower() == "/help":
            print(_HELP)
        elif command[:1] == "/" and command[1:].isalpha() and not words:
            print("There is no such command. /help lists them.")
        elif line:
            recalled = str(chat.recall(line, **ids))
            _take_turn(chat, line, ids, interactive=interactive)


def _forget(memory: Memory, words: str, session_id: str, user_id: str | None) -> str:
    scope: dict[str, Any] = {"user_id": user_id} if user_id else {"session_id": session_id}
    try:
        count = len(forget_mentions(memory, words, **scope)) if words else memory.undo(session_id)
    except InvalidInputError as error:
        return f"Nothing was erased: {error}"
    return f"{counted(count, 'message')} forgotten." if count or not words else "No stored message has these words."


def _take_turn(chat: MemoryGraph, line: str, ids: dict[str, Any], *, interactive: bool) -> None:
    print("assistant> " * interactive, end="", flush=True)
    try:
        with model_errors():
            for token, _ in chat.stream({"messages": [("user", line)], **ids}, stream_mode="messages"):
                print(printable(token.text), end="", flush=True)
    except (KeyboardInterrupt, ModelError) as error:
        if not interactive:
            raise
        print(f"\n{str(error) or 'Stopped.'} That turn was not stored.", end="")
    print()


def _read(prompt: str) -> str | None:
    try:
        line = input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        print(end="\n" * bool(prompt))
        return None
    return None if line.lower() in ("/exit", "/quit") else line
