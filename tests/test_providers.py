"""The real clients of Anthropic and OpenAI, against servers that enforce those providers' rules."""

import json
import os
from itertools import pairwise

import anthropic
import pytest
from helpers import FRONT_ENDS, age_out, ask, exchange, react, seen, texts, thread, with_front_end
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from providers import StrictProvider

from conversational import SimpleMemory, with_memory
from conversational.recall.tokens import count_tokens
from conversational.testing import StandInModel

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


@pytest.fixture
def server():
    with StrictProvider() as server:
        yield server


def client(name, server):
    settings = {"model": "any", "api_key": "none", "max_retries": 0}
    if name == "anthropic":
        return ChatAnthropic(base_url=server.url, max_tokens=2000, **settings)
    modes = {"completions": {}, "responses": {"use_responses_api": True}, "chained": {"use_previous_response_id": True}}
    return ChatOpenAI(base_url=f"{server.url}/v1", **settings, **modes[name])


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
@pytest.mark.parametrize("placement", ["exchange", "user", "inline"])
@pytest.mark.parametrize("name", ["anthropic", "completions", "responses", "chained"])
def test_a_thread_with_a_tool_loop_and_interrupts(server, memory, name, placement, front_end):
    def start():  # Each call is made through a new agent, as by another worker.
        approval = [HumanInTheLoopMiddleware({"weather": True})]
        options = {"placement": placement, "profile": True}
        return with_front_end(front_end, client(name, server), memory, approval, options, checkpointer=saver)

    saver, config = InMemorySaver(), thread(user_id="u")
    exchange(memory, "I hate cold weather.", session_id="earlier", user_id="u")
    for number, text in enumerate(("Hello", "How is the weather?", "Thanks", "And the weather now?")):
        memory.pin("turn", f"PIN {number}", user_id="u")
        result = start().invoke(ask(text), config)
        assert f"PIN {number}" in json.dumps(server.requests[-1])
        while "__interrupt__" in result:
            exchange(memory, f"I love warm weather, {len(server.requests)}.", session_id="meanwhile", user_id="u")
            memory.pin(f"new {len(server.requests)}", "Pinned meanwhile", user_id="u")
            result = start().invoke(APPROVE, config)
    assert len(server.requests) == 8 and texts(memory.history("s"))[-2:] == ["And the weather now?", "Okay."]


@pytest.mark.parametrize("placement", ["exchange", "system", "none"])
@pytest.mark.parametrize("name", ["anthropic", "chained"])
def test_a_graph_of_ones_own_keeps_its_thinking_in_the_checkpoint(server, name, placement):
    def answer(state):
        return {"messages": [*state["messages"], client(name, server).invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")
    chat = with_memory(builder.compile(InMemorySaver()), SimpleMemory(), placement=placement)
    for number in range(3):
        chat.memory.pin("turn", f"PIN {number}", session_id="s")
        result = chat.invoke(ask("Hello"), thread())
        assert (f"PIN {number}" in json.dumps(server.requests[-1])) == (placement != "none")
    chat.invoke(ask("Incognito"), thread(memory_options={"enabled": False}))
    assert [len(message.content) for message in result["messages"][1::2]] == [2, 2, 2]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_an_expired_link_fails_one_turn_at_most(server, front_end):
    chat = with_front_end(front_end, client("anthropic", server), SimpleMemory())
    image = {"type": "image", "url": "https://images.example/cat.png"}
    chat.invoke({"messages": [HumanMessage([{"type": "text", "text": "My cat"}, image])], "session_id": "s"})
    chat.invoke(ask("Nice?"))
    assert "cat.png" in json.dumps(server.requests[-1])
    server.expired.add(image["url"])
    with pytest.raises(anthropic.BadRequestError):
        chat.invoke(ask("Still nice?"))
    chat.invoke(ask("Still nice?"))
    assert "My cat [attachment]" in json.dumps(server.requests[-1])


def test_what_a_provider_would_refuse_is_not_replayed(server):
    chat = with_memory(client("anthropic", server), SimpleMemory(), short_term_messages=None, max_context_tokens=None)
    marked = {"type": "text", "text": "Look", "cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}
    for _ in range(5):
        chat.memory.add(
            [HumanMessage([marked, {"type": "text", "text": " "}, image]), AIMessage("\n\n")], session_id="s"
        )
    chat.invoke({"messages": [HumanMessage([marked])], "session_id": "s"})
    assert json.dumps(server.requests[-1]).count("cache_control") == 1


def test_bytes_come_back_as_bytes_and_a_document_under_another_name(db):
    document = {"document": {"name": "terms", "format": "pdf", "source": {"bytes": b"\x89PDF"}}}
    with SimpleMemory(db) as memory:
        memory.add([HumanMessage([{"type": "text", "text": "Read"}, document]), AIMessage("Done")], session_id="s")
    model, agent = react()
    with_memory(agent, SimpleMemory(db)).invoke(ask("Hello"))
    replayed = model.prompts[0][0].content[1]["document"]
    assert replayed["source"] == {"bytes": b"\x89PDF"} and replayed["name"] != "terms"
    assert SimpleMemory(db).history("s")[0].content[1] == document


@pytest.mark.parametrize(
    "block",
    [
        {"type": "text-plain", "mime_type": "text/plain", "text": "lorem ipsum " * 30_000},
        {"type": "document", "source": {"type": "text", "data": "lorem ipsum " * 30_000}},
        {"type": "file", "mime_type": "application/pdf", "base64": "QUJD" * 90_000},
    ],
)
def test_a_large_attachment_counts_for_its_size(block):
    memory, (model, agent) = SimpleMemory(), react()
    memory.add([HumanMessage([{"type": "text", "text": "Read"}, block]), AIMessage("Done")], session_id="s")
    with_memory(agent, memory).invoke(ask("Hello"))
    assert model.prompts[0][0].content == "Read [attachment]"


@pytest.mark.parametrize("reasoning", ["<think>Maybe her cat is ill.</think>", "Maybe her cat is ill.\n</think>\n\n"])
def test_reasoning_in_the_text_is_kept_but_never_comes_back(memory, reasoning):
    exchange(memory, "She leaves her food.", f"{reasoning}Try a smaller bowl.")
    model, agent = react()
    for _ in range(2):
        with_memory(agent, memory).invoke(ask("Is the cat ill, or should I try a smaller bowl?"))
        assert "Try a smaller bowl." in seen(model) and "Maybe" not in seen(model)
        age_out(memory)
    assert memory.history("s")[1].content.startswith(reasoning)


def long_thread(front_end, memory, turns, **options):
    model = StandInModel(reply=lambda messages: "That is a fair point, and worth coming back to some day.")
    chat = with_front_end(
        front_end, model, memory, options=options, checkpointer=InMemorySaver(), system_prompt="Be kind."
    )
    memory.pin("diet", "vegan", session_id="s")
    lines = ["My locker code is 7741.", *(f"Item {n} of the list went well." for n in range(turns - 2))]
    for line in (*lines, "What is my locker code?"):
        result = chat.invoke(ask(line), thread(), durability="exit")
    assert len(result["messages"]) == 2 * turns
    return model


def test_consecutive_prompts_of_a_long_thread_share_a_prefix(memory):
    exchange(memory, "An earlier item went badly.")
    prompts = ["\n".join(texts(prompt)) for prompt in long_thread("wrapper", memory, 200).prompts]
    shares = [len(os.path.commonprefix(pair)) / len(pair[1]) for pair in pairwise(prompts)]  # noqa: RUF071
    assert sum(shares) / len(shares) > 0.9 and shares[-1] > 0.97


@pytest.mark.parametrize(("front_end", "turns"), [("wrapper", 200), ("middleware", 30)])
def test_a_trimmed_thread_stays_within_the_budget_and_recalls_its_start(memory, front_end, turns):
    model = long_thread(front_end, memory, turns, trim_thread=True, max_context_tokens=500)
    assert max(sum(count_tokens(message.text) + 4 for message in prompt[1:-1]) for prompt in model.prompts) <= 500
    assert model.prompts[-1][0].text == "Be kind." and len(model.prompts[-1]) == 10
    assert "7741" in seen(model) and "vegan" in seen(model)
