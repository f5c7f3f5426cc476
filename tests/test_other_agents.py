"""Agents that other people wrote: their guards, summarisers, reducers and habits."""

import asyncio
import logging
import operator
from typing import Annotated, TypedDict

import pytest
from agents import Rag, line
from blockbuster import blockbuster_ctx
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from helpers import ask, call, echo, exchange, react, seen, texts, thread, weather
from langchain.agents import create_agent
from langchain.agents.middleware import PIIDetectionError, PIIMiddleware, SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command

from conversational import InvalidInputError, Memory, SimpleMemory, with_memory
from conversational.recall.tokens import count_tokens
from conversational.testing import StandInModel

Plain = TypedDict("Plain", {"messages": list, "rows": list}, total=False)  # noqa: UP013


@pytest.fixture
def pinned():
    memory = SimpleMemory()
    exchange(memory, "Earlier", "Noted.")
    memory.pin("allergy", "peanuts", session_id="s")
    return memory


@pytest.mark.parametrize("deep", [False, True])
def test_a_summariser_sees_the_bare_state_and_the_model_keeps_its_pin_and_question(pinned, deep):
    writer, model, limits = (
        StandInModel(reply=lambda _: "Summary"),
        StandInModel(reply=echo),
        {"trigger": ("messages", 6), "keep": ("messages", 2)},
    )
    summariser = (
        DeepSummarization(writer, backend=StateBackend(), **limits)
        if deep
        else SummarizationMiddleware(writer, **limits)
    )
    chat = with_memory(create_agent(model, middleware=[summariser], checkpointer=InMemorySaver()), pinned)
    for number in range(12):
        chat.invoke(ask(f"Question {number}"), thread())
        assert model.prompts[-1][-1].text == f"Question {number}" and seen(model).count("peanuts") == 1
    assert writer.prompts and "peanuts" not in str(writer.prompts)


@pytest.mark.parametrize("placement", ["exchange", "system", "inline"])
def test_a_blocking_guard_redacts_recalled_text_and_blocks_only_new_input(memory, placement):
    model, agent = react(middleware=[PIIMiddleware("email", strategy="block")])
    exchange(memory, "Who can help?", "For support, write to help@example.org", session_id="old", user_id="u")
    chat = with_memory(agent, memory, placement=placement)
    chat.invoke(ask("Where did you say to write for support?", user_id="u"))
    assert "write to [REDACTED_EMAIL]" in seen(model) and "example.org" not in seen(model)
    with pytest.raises(PIIDetectionError):
        chat.invoke(ask("I am a@example.com", user_id="u"))


@pytest.mark.parametrize("placement", ["inline", "user", "exchange"])
def test_a_graph_with_no_history_gets_memory_in_its_question_or_is_told(pinned, placement, caplog):
    model = StandInModel(reply=lambda _: "Answer")

    def generate(state):
        return {"answer": model.invoke(state["question"]).text, "question": state["question"]}

    chat = with_memory(
        line(Rag, InMemorySaver(), generate), pinned, input_key="question", output_key="answer", placement=placement
    )
    result = chat.invoke({"question": "Dinner?", "session_id": "s"}, thread())
    added = count_tokens(seen(model)) - count_tokens("Dinner?")
    assert ("peanuts" in seen(model)) == ("Earlier" in seen(model)) == (placement != "exchange") != bool(caplog.records)
    assert added <= result["memory_report"]["tokens"] <= 1.5 * added
    assert result["question"] == "Dinner?" and texts(pinned.history("s"))[2:] == ["Dinner?", "Answer"]
    assert "peanuts" not in str(list(chat.get_state_history(thread())))


@pytest.mark.parametrize("budget", range(0, 300, 25))
def test_inline_stays_within_the_budget(pinned, budget):
    exchange(pinned, 'A "quoted"\nline\n' * 30, "\\" * 90)
    model, agent = react()
    with_memory(agent, pinned, placement="inline", max_context_tokens=budget).invoke(ask("Hi"))
    assert len(model.prompts[0]) == 1 and count_tokens(seen(model)) <= budget + 1


def test_an_input_that_is_a_tool_call_is_run(pinned):
    def tools(state):
        return ToolNode([weather]).invoke(state)

    request = AIMessage("", tool_calls=[call("weather", city="Oslo")])
    result = with_memory(line(MessagesState, None, tools), pinned).invoke({"messages": [request], "session_id": "s"})
    assert texts(result["messages"]) == ["", "Sunny in Oslo"]


REWRITES = {
    "white space collapsed": lambda messages: [{**m, "content": " ".join(m["content"].split())} for m in messages],
    "rebuilt in capitals": lambda messages: [{"role": m["role"], "content": m["content"].upper()} for m in messages],
    "rewritten": lambda messages: [{"role": m["role"], "content": f"{len(m['content'])} letters"} for m in messages],
    "the last five": lambda messages: messages[-5:],
    "the last five, copied": lambda messages: [dict(m) for m in messages[-5:]],
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_memory_is_lifted_off_whatever_a_node_makes_of_the_list(pinned, rewrite):
    def node(state):
        assert "peanuts" in str(state["messages"])
        return {"messages": [*REWRITES[rewrite](state["messages"]), {"role": "assistant", "content": "Noted."}]}

    given = [
        {"role": role, "content": text}
        for role, text in (("user", "Earlier"), ("assistant", "Noted."), ("user", "A  b"))
    ]
    result = with_memory(line(Plain, InMemorySaver(), node), pinned).invoke(
        {"messages": given, "session_id": "s"}, thread()
    )
    assert result["messages"] == [*REWRITES[rewrite](given), {"role": "assistant", "content": "Noted."}]


def test_a_large_unrelated_update_is_not_looked_into(pinned):
    class Row(dict):
        def items(self):
            raise AssertionError

    def node(state):
        return {"messages": [*state["messages"], AIMessage("Done")], "rows": rows}

    rows = [Row(number=number) for number in range(20_000)]
    assert with_memory(line(Plain, None, node), pinned).invoke(ask("Go"))["rows"] is rows


@pytest.mark.parametrize("reducer", [None, operator.add])
def test_trimming_leaves_a_list_that_nodes_write_whole(pinned, reducer):
    def node(state):
        prompts.append([item["content"] for item in state["messages"]])
        return {"messages": [*([] if reducer else state["messages"]), {"role": "assistant", "content": "Done"}]}

    prompts, roles = [], ("user", "assistant")
    given = [
        {"role": "system", "content": "Mine"},
        *({"role": roles[n % 2], "content": f"Line {n}"} for n in range(21)),
    ]
    state = TypedDict("State", {"messages": Annotated[list, reducer] if reducer else list})  # noqa: UP013
    chat = with_memory(line(state, None, node), pinned, trim_thread=True, short_term_messages=2)
    assert chat.invoke({"messages": given, "session_id": "s"})["messages"][:-1] == given
    assert [text for text in prompts[0] if text.startswith(("Mine", "Line"))] == [
        "Mine",
        "Line 18",
        "Line 19",
        "Line 20",
    ]


def test_settings_on_the_wrapper_are_the_agents(pinned):
    agent = react(checkpointer=InMemorySaver())[1].with_config(tags=["mine"])
    chat = with_memory(agent, pinned)
    assert chat.config["tags"] == ["mine"]
    chat.interrupt_before_nodes = ["tools"]
    chat.invoke(ask("The weather?"), thread())
    assert chat.get_state(thread()).next == ("tools", "tools")
    with pytest.raises(InvalidInputError, match="agent's own builder"):
        chat.builder.compile().invoke(ask("Hello"))

    async def slow(state):
        await asyncio.sleep(30)

    chat = with_memory(slow, pinned)
    chat.step_timeout = 0.01
    with pytest.raises(TimeoutError):
        asyncio.run(chat.ainvoke(ask("Hello")))


def test_a_remote_graph_with_a_thread_is_refused(pinned):
    with pytest.raises(InvalidInputError, match="on the server"):
        with_memory(RemoteGraph("agent", client=object()), pinned).invoke(ask("Hello"), thread())


def test_a_deep_agent_that_pauses_keeps_a_question_given_as_a_dict(pinned):
    agent = create_deep_agent(
        StandInModel(reply=echo), [weather], interrupt_on={"weather": True}, checkpointer=InMemorySaver()
    )
    chat = with_memory(agent, pinned)
    chat.invoke({"messages": [{"role": "user", "content": "The weather?"}], "session_id": "s"}, thread())
    chat.invoke(Command(resume={"decisions": [{"type": "approve"}] * 2}), thread())
    assert texts(pinned.history("s"))[2:] == ["The weather?", "Re: Sunny in Rome"]


@pytest.mark.parametrize(
    ("last", "answer"),
    [
        (HumanMessage("Lima.", name="researcher"), ["Lima."]),
        (AIMessage("", tool_calls=[call("submit", answer="Lima.", sources=[1])]), ["Lima."]),
        (AIMessage("", tool_calls=[call("Capital", city="Lima")]), ['{"city": "Lima"}']),
        (AIMessage("", tool_calls=[call("look_up", country="Peru")]), []),
    ],
)
def test_an_answer_in_another_form_is_stored_as_the_assistants(pinned, last, answer):
    with_memory(line(MessagesState, None, lambda state: {"messages": [last]}), pinned).invoke(ask("Capital?"))
    assert [(message.type, message.text) for message in pinned.history("s")[3:]] == [("ai", text) for text in answer]


def test_a_graph_factory_may_wrap_on_the_event_loop(db):
    async def factory():
        with blockbuster_ctx() as guard:
            guard.functions["threading.Lock.acquire"].deactivate()  # As LangGraph's server does.
            chat = with_memory(agent, db, timezone="Asia/Kathmandu")
            return await chat.ainvoke(ask("Hello"))

    agent = react()[1]
    assert asyncio.run(factory())["memory_report"]["stored"]


def test_a_swallowed_failure_is_logged_with_its_frames_and_no_text(caplog):
    class Broken(Memory):
        def recall(self, query, **arguments):
            raise KeyError("Secret")

    with caplog.at_level(logging.WARNING):
        with_memory(react()[1], Broken()).invoke(ask("Secret"))
    assert "test_other_agents.py" in caplog.text and ", in recall" in caplog.text and "Secret" not in caplog.text
