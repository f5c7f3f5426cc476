"""A real agent, embedder and SQLite file; a scripted user; and a restart and a new session in the middle."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from langchain.agents import create_agent
from langchain.agents.middleware import before_agent
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.tools import tool

from conversational.cli.chat import chat_model, model_errors
from conversational.cli.shared import open_memory
from conversational.display import one_line, printable, speaker
from conversational.graph.turn import current_recall
from conversational.graph.wrap.graph import with_memory
from conversational.testing.model import StandInModel, quote_prompt

_BEFORE_RESTART = (
    "Hi! My name is Alice and I live in San Francisco.",
    "What's the weather in San Francisco?",
    "I'm allergic to peanuts, so I bake my own snacks.",
    "Yesterday's loaf came out too dense.",
    "Big news: we moved, and I live in Portland now.",
)
_AFTER_RESTART = (
    "Suggest a Thai dish for tonight.",
    "What was the weather when you looked it up?",
    "Where do I live?",
    "What's my name?",
)


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is 18 °C and foggy in {city} (sample data)."


def _stand_in_reply(messages: list[BaseMessage]) -> str | AIMessage:
    if isinstance(messages[-1], HumanMessage) and (asked := re.search(r"weather in ([\w ]+)", messages[-1].text)):
        return AIMessage("", tool_calls=[{"name": "get_weather", "args": {"city": asked[1]}, "id": uuid4().hex}])
    if messages[-1].text.startswith("Suggest"):
        return "A stand-in cannot suggest anything. A real model would go by the lines above."
    return quote_prompt(messages)


@before_agent
def _show_recall(state: Any, runtime: Any) -> None:
    recall = current_recall()
    counts = (
        f"{len(recall.history)} recent messages, {len(recall.relevant)} relevant, {len(recall.profile)} in the profile"
    )
    print(f"  memory: {counts}, {recall.tokens} tokens")
    for hit in recall.relevant:
        print(f"    {hit.similarity:.2f} ({hit.reason}) {speaker(hit.message)}: {one_line(hit.excerpt, 80)}")
    for hit in recall.profile:
        if hit.message.type == "human":
            print(f"    profile ({hit.reason}): {one_line(hit.excerpt, 80)}")


def run_demo(
    model: str | None, base_url: str | None, location: str | None, embedder: str | None, index: str, long_term: int
) -> None:
    llm = chat_model(model, base_url) if model else StandInModel(reply=_stand_in_reply)
    print(
        f"Model: {printable(model)}"
        if model
        else "Model: a stand-in, not a language model. It can only quote its prompt. Pass --model for a real one."
    )
    agent = create_agent(llm, [get_weather], middleware=[_show_recall])
    user_id = f"demo-{uuid4().hex[:8]}"

    def converse(where: str, session_id: str, lines: Sequence[str]) -> None:
        with open_memory(where, embedder, index, create=True) as memory, model_errors():
            chat = with_memory(agent, memory, long_term_messages=long_term, profile=long_term > 0, remember_tools=True)
            for line in lines:
                print(f"\nAlice: {line}")
                result = chat.invoke({"messages": [("user", line)], "session_id": session_id, "user_id": user_id})
                print(f"Agent: {printable(result['messages'][-1].text)}")

    with tempfile.TemporaryDirectory() as folder:
        where = location or str(Path(folder, "demo.db"))
        converse(where, f"{user_id}-1", _BEFORE_RESTART)
        print("\n--- The memory is closed and reopened. Alice starts a new session. ---")
        converse(where, f"{user_id}-2", _AFTER_RESTART)
