"""Every kind of agent, through every kind of call, bare and wrapped."""

import asyncio
import dataclasses
import re

import pytest
from agents import BY_POSITION, KINDS, RAG_KEYS, build
from helpers import assert_valid, exchange, seen, texts, thread
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from conversational import SimpleMemory, with_memory

COMPARED = ["messages", "custom", "updates", "values"]
QUESTIONS = ["How is the weather? Mail a@example.com", "Thank you"]
RESUMES = {
    "approval": Command(resume={"decisions": [{"type": "approve"}]}),
    "asks_back": Command(resume="yes"),
    "breakpoint_before_tools": None,
}
_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}|call_[0-9a-f]{8}|\b[0-9a-f]{32,64}\b")


def plain(value):
    """Comparable data, without ids or the documented addition."""
    if isinstance(value, BaseMessage):
        return [type(value).__name__, value.content, value.name, plain(getattr(value, "tool_calls", []))]
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        names = (
            type(value).model_fields if isinstance(value, BaseModel) else [f.name for f in dataclasses.fields(value)]
        )
        return [type(value).__name__, {name: plain(getattr(value, name)) for name in names}]
    if isinstance(value, dict):
        if "langgraph_node" in value:
            value = {key: item for key, item in value.items() if key.startswith(("langgraph", "lc_agent", "tags"))}
        return {plain(key): plain(item) for key, item in value.items() if key != "memory_report"}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return _ID.sub("ID", value) if isinstance(value, str) else value


async def collect(chunks):
    return [plain(chunk) async for chunk in chunks]


async def events(graph, input, config):
    kept = []
    async for event in graph.astream_events(input, config):
        if event["event"] == "on_chat_model_stream":
            kept.append([event["metadata"]["langgraph_node"], event["data"]["chunk"]])
        elif event["event"] == "on_tool_end" or (event["event"] == "on_chain_end" and not event["parent_ids"]):
            kept.append(event["data"]["output"])
    return kept


CALLS = {
    "invoke": lambda graph, *given: graph.invoke(*given),
    "invoke v2": lambda graph, *given: graph.invoke(*given, version="v2"),
    "ainvoke": lambda graph, *given: asyncio.run(graph.ainvoke(*given)),
    "batch": lambda graph, input, config: graph.batch([input], [config]),
    "abatch": lambda graph, input, config: asyncio.run(graph.abatch([input], [config])),
    "stream": lambda graph, *given: [plain(chunk) for chunk in graph.stream(*given)],
    "astream_events": lambda *given: asyncio.run(events(*given)),
}
for label, settings in {
    **{mode: {"stream_mode": mode} for mode in COMPARED},
    "all": {"stream_mode": COMPARED},
    "subgraphs": {"stream_mode": COMPARED, "subgraphs": True},
    "v2": {"stream_mode": COMPARED, "subgraphs": True, "version": "v2"},
}.items():
    CALLS[f"stream {label}"] = lambda graph, *given, s=settings: [plain(chunk) for chunk in graph.stream(*given, **s)]
    CALLS[f"astream {label}"] = lambda graph, *given, s=settings: asyncio.run(collect(graph.astream(*given, **s)))


def wrapped(name, saver):
    memory = SimpleMemory()
    exchange(memory, "REMEMBERED question", "REMEMBERED answer")
    memory.pin("fact", "REMEMBERED pin", session_id="s")
    model, agent = build(name, saver)
    placement = "inline" if name in BY_POSITION else "exchange"
    return model, with_memory(agent, memory, placement=placement, **RAG_KEYS if name == "rag" else {})


def converse(name, graph, call, checkpointed):
    config, results = thread(session_id="s"), []
    for question in QUESTIONS:
        input = (
            {"question": question}
            if name == "rag"
            else {"messages": [("user", question)], "topic": "x", "steps": ["in"]}
        )
        results.append(call(graph, input, config))
        if checkpointed:
            state = graph.get_state(config)
            results.append([state.values, state.next, state.interrupts])
            if state.next:
                results.append(call(graph, RESUMES[name], config))
    return plain(results)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", KINDS)
def test_wrapped_equals_bare(name, call, checkpointed):
    savers = [InMemorySaver() if checkpointed else None for _ in range(2)]
    model, chat = wrapped(name, savers[0])
    expected = converse(name, build(name, savers[1])[1], CALLS[call], checkpointed)
    actual = converse(name, chat, CALLS[call], checkpointed)
    assert actual == expected

    if name in RESUMES and not checkpointed:
        return
    if not (name == "agentic_rag" and checkpointed):  # There it answers the thread's first question, as it does bare.
        assert seen(model).count("REMEMBERED") == 3
    assert_valid(model.prompts[-1], alternating=name not in ("supervisor", "swarm", "network"))
    stored = chat.memory.history("s")[2:]
    assert [message.type for message in stored] == ["human", "ai"] * 2
    assert texts(stored)[::2] == [
        QUESTIONS[0].replace("a@example.com", "[REDACTED_EMAIL]") if name == "redacting" else QUESTIONS[0],
        QUESTIONS[1],
    ]
    if checkpointed:
        assert b"REMEMBERED" not in repr((savers[0].storage, savers[0].writes, savers[0].blobs)).encode()


@pytest.mark.parametrize("mode", ["tasks", "checkpoints", "debug", "tools"])
@pytest.mark.parametrize("name", ["agent", "supervisor", "functional"])
def test_the_other_modes_give_as_many_chunks(name, mode):
    def count(graph):
        return len(list(graph.stream({"messages": [("user", QUESTIONS[0])]}, thread(session_id="s"), stream_mode=mode)))

    assert count(wrapped(name, InMemorySaver())[1]) == count(build(name, InMemorySaver())[1])


@pytest.mark.parametrize("name", ["agent", "nested", "nested_with_its_own_thread"])
def test_a_trace_gains_only_the_three_steps(name):
    async def runs(graph):
        stream = graph.astream_events({"messages": [("user", QUESTIONS[1])]}, thread(session_id="s"))
        return [event["name"] async for event in stream if event["event"].endswith("_start")]

    root, *inside = asyncio.run(runs(build(name, InMemorySaver())[1]))
    expected = [root, "memory_recall", "agent", *inside, "memory_store"]
    assert asyncio.run(runs(wrapped(name, InMemorySaver())[1])) == expected


@pytest.mark.parametrize("placement", ["user", "system", "inline", "none"])
@pytest.mark.parametrize("name", [name for name in KINDS if name not in BY_POSITION])
def test_no_placement_leaks_into_output_or_store(name, placement):
    model, chat = wrapped(name, InMemorySaver())
    chat = with_memory(chat, chat.memory, placement=placement, **RAG_KEYS if name == "rag" else {})
    results = converse(name, chat, CALLS["stream subgraphs"], checkpointed=True)
    assert "REMEMBERED" not in str(results) + str(chat.memory.history("s")[2:])
    assert seen(model).count("REMEMBERED") == (0 if placement == "none" else 3)
