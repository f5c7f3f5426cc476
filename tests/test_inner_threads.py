"""A graph inside the agent may have a thread of its own. That never shows what the memory has erased either."""

import asyncio
import operator
import re
import runpy
import threading
from typing import Annotated, TypedDict

import pytest
from helpers import ROOT, WordHash, ask, assert_valid, call, find, react, say, texts, thread, with_front_end
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Command, Send, interrupt

from conversational import (
    MemoryRecall,
    MemoryStore,
    SimpleMemory,
    StorageError,
    VectorMemory,
    memory_tools,
    with_memory,
)
from conversational.testing import StandInModel


@pytest.fixture
def memory():
    with VectorMemory(embedder=WordHash(256), related_cosine=0.3) as memory:
        yield memory


def forget(memory, text):
    return memory.forget(turn_id=find(memory, text).turn_id)


def calls(name, **arguments):
    return AIMessage("", tool_calls=[call(name, **arguments)])


def one_node(node, checkpointer, state=MessagesState, **schemas):
    return StateGraph(state, **schemas).add_node("node", node).add_edge(START, "node").compile(checkpointer)


@tool
def confirm() -> str:
    """Ask the user."""
    return interrupt("Sure?")


def expert(**arguments):
    return react(lambda _: "Okay.", checkpointer=True, **arguments)


def with_the_messages(agent):
    return lambda state: agent.invoke(state)


def with_their_text(agent):
    return lambda state: {"messages": agent.invoke({"messages": [state["messages"][-1].text]})["messages"][-1:]}


def in_other_words(agent):
    def delegate(state):
        agent.invoke({"messages": [f"Task: {state['messages'][-1].text}"]})
        return {"messages": [("ai", "Done.")]}

    return delegate


def two_levels_down(agent):
    return one_node(with_their_text(agent), None)


@pytest.mark.parametrize("calling", [with_the_messages, with_their_text, two_levels_down])
@pytest.mark.parametrize("enabled", [True, False])
def test_a_graph_that_a_function_calls_loses_the_erased_turn_and_keeps_the_others(memory, calling, enabled):
    model, agent = expert()
    chat = with_memory(one_node(calling(agent), InMemorySaver()), memory)
    say(chat, "First", "My code is ZQ41", "Later")
    assert "My code is ZQ41" in texts(model.prompts[-1])
    forget(memory, "My code is ZQ41")
    say(chat, "Now", "Last", memory_options={"enabled": enabled})
    assert texts(model.prompts[-2]) == ["First", "Okay.", "Later", "Okay.", "Now"]
    assert texts(model.prompts[-1]) == ["First", "Okay.", "Later", "Okay.", "Now", "Okay.", "Last"]


def test_what_it_was_told_in_other_words_goes_once_for_each_erasure(memory):
    model, agent = expert()
    chat = with_memory(one_node(in_other_words(agent), InMemorySaver()), memory)
    for code in ("ZQ41", "XW77"):
        say(chat, f"My code is {code}", "Later")
        forget(memory, f"My code is {code}")
        say(chat, "Now", "Next", "Last")
        assert texts(model.prompts[-1]) == ["Task: Now", "Okay.", "Task: Next", "Okay.", "Task: Last"]


def test_an_erasure_elsewhere_or_from_before_it_began_costs_it_nothing(memory):
    model, agent = expert()
    chat = with_memory(one_node(in_other_words(agent), InMemorySaver()), memory, placement="none")
    say(chat, "Old", name="earlier")
    say(chat, "Other", session="other", name="other")
    forget(memory, "Old")
    say(chat, "First")
    forget(memory, "Other")
    say(chat, "Now")
    assert texts(model.prompts[-1]) == ["Task: First", "Okay.", "Task: Now"]


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_subagent_that_a_tool_calls_is_followed(memory, front_end, asynchronous, tmp_path):
    model, agent = expert()

    @tool
    def consult(request: str) -> str:
        """Ask the expert."""
        return agent.invoke({"messages": [request]})["messages"][-1].text

    async def consult_async(request):
        return (await agent.ainvoke({"messages": [request]}))["messages"][-1].text

    def reply(messages):
        is_done = isinstance(messages[-1], ToolMessage)
        return "Done." if is_done else calls("consult", request=f"Task: {messages[-1].text}")

    async def run(saver):
        chat = with_front_end(front_end, StandInModel(reply=reply), memory, (), {}, [consult], saver)
        for text in ("My code is ZQ41", "Later", "Now", "Last"):
            if text == "Now":
                assert "Task: My code is ZQ41" in texts(model.prompts[-1])
                forget(memory, "My code is ZQ41")
            turn = ask(text, user_id="u"), thread()
            await chat.ainvoke(*turn) if asynchronous else chat.invoke(*turn)

    async def on_sqlite():
        consult.coroutine = consult_async
        async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver:
            await run(saver)

    asyncio.run(on_sqlite() if asynchronous else run(InMemorySaver()))
    assert texts(model.prompts[-1]) == ["Task: Now", "Okay.", "Task: Last"]


def test_a_graph_that_a_task_calls_is_followed(memory):
    model, agent = expert()

    @task
    def consult(text):
        return agent.invoke({"messages": [text]})["messages"][-1]

    @entrypoint(checkpointer=InMemorySaver())
    def workflow(state):
        return {"messages": [consult(convert_to_messages(state["messages"])[-1].text).result()]}

    chat = with_memory(workflow, memory)
    say(chat, "My code is ZQ41", "Later")
    assert "My code is ZQ41" in texts(model.prompts[-1])
    forget(memory, "My code is ZQ41")
    say(chat, "Now")
    assert texts(model.prompts[-1]) == ["Later", "Okay.", "Now"]


def merge_all(messages, writes):
    for write in writes:
        messages = add_messages(messages, write)
    return messages


def transcript():
    return Annotated[list, pytest.importorskip("langgraph.channels.transcript").TranscriptChannel]


CHANNELS = {
    "merged": lambda: Annotated[list, add_messages],
    "appended": lambda: Annotated[list, operator.add],
    "replaced": lambda: list,
    "deltas": lambda: Annotated[list, DeltaChannel(merge_all)],
    "snapshots": lambda: Annotated[list, DeltaChannel(merge_all, snapshot_frequency=1)],
    "transcript": transcript,
}


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize(
    ("saver", "channel"),  # SqliteSaver stores no transcripts.
    [*(("memory", name) for name in CHANNELS), *(("sqlite", name) for name in CHANNELS if name != "transcript")],
)
def test_every_kind_of_list_is_revised_for_good_even_by_a_run_that_does_not_write_it(
    memory, channel, durability, saver
):
    shown = []

    def note(state):
        notes = state.get("notes", [])
        shown.append((texts(notes), state.get("runs", 0)))
        if state["request"] == "Idle":
            return {"runs": state["runs"] + 1}
        new = [HumanMessage(f"Task: {state['request']}"), *convert_to_messages([("ai", "Okay.")])]
        return {"notes": notes + new if channel == "replaced" else new, "runs": state.get("runs", 0) + 1}

    def delegate(state):
        inner.invoke({"request": state["messages"][-1].text}, durability=durability)
        return {"messages": [("ai", "Done.")]}

    inner = one_node(note, True, TypedDict("Inner", {"request": str, "runs": int, "notes": CHANNELS[channel]()}))
    with SqliteSaver.from_conn_string(":memory:") as sqlite:
        chat = with_memory(one_node(delegate, sqlite if saver == "sqlite" else InMemorySaver()), memory)
        say(chat, "My code is ZQ41", "Later")
        forget(memory, "My code is ZQ41")
        say(chat, "Idle", "Now", "Last")
    assert shown[1:] == [(["Task: My code is ZQ41", "Okay."], 1), ([], 2), ([], 3), (["Task: Now", "Okay."], 4)]


def test_a_summary_that_only_a_subgraph_has_goes(memory):
    summariser = StandInModel(reply=lambda messages: "ZQ41" if "ZQ41" in repr(messages) else "Small talk")
    middleware = [SummarizationMiddleware(summariser, trigger=("messages", 4), keep=("messages", 1))]
    model, agent = react(lambda _: "Okay.", middleware=middleware)
    subgraph = one_node(agent, True, output_schema=TypedDict("Output", {"is_done": bool}))
    chat = with_memory(one_node(subgraph, InMemorySaver()), memory)
    say(chat, "My code is ZQ41", "Later", "Still later")
    assert "ZQ41" in model.prompts[-1][0].text
    forget(memory, "My code is ZQ41")
    for question in ("Now", "Last"):
        say(chat, question)
        assert "ZQ41" not in repr(model.prompts[-1]) + repr(summariser.prompts[-1])


def test_a_search_result_that_only_it_has_is_emptied_when_another_session_loses_the_message(memory):
    def reply(messages):
        return calls("search_memory", query="door code") if messages[-1].text == "Look it up" else "Okay."

    memory.add([HumanMessage("The door code is ZQ41")], session_id="other", user_id="u")
    model, agent = react(reply, tools=memory_tools(memory), checkpointer=True)
    chat = with_memory(one_node(with_their_text(agent), InMemorySaver()), memory, placement="none")
    say(chat, "Look it up", "Later")
    assert "ZQ41" in repr(model.prompts[-1])
    memory.forget(session_id="other")
    say(chat, "Now")
    assert "ZQ41" not in repr(model.prompts[-1]) and "Later" in texts(model.prompts[-1])
    assert_valid(model.prompts[-1])


@pytest.mark.parametrize(
    ("calling", "placement"),
    [(with_the_messages, placement) for placement in ("system", "exchange", "user", "inline")]
    + [(in_other_words, "user")],
)
def test_what_one_turn_recalled_is_not_shown_to_the_next(memory, calling, placement):
    memory.add([HumanMessage("The door code is ZQ41")], session_id="other", user_id="u")
    model, agent = expert()
    chat = with_memory(one_node(calling(agent), InMemorySaver()), memory, placement=placement)
    for _ in range(2):
        say(chat, "What is the door code?")
        assert repr(texts(model.prompts[-1])).count("ZQ41") == 1
    memory.forget(session_id="other")
    say(chat, "What is the door code?")
    assert "ZQ41" not in repr(model.prompts[-1]) and texts(model.prompts[-1]).count("Okay.") == 2


def test_a_second_call_in_one_turn_still_has_what_that_turn_recalled_in_its_place(memory):
    memory.add([HumanMessage("The door code is ZQ41")], session_id="other", user_id="u")
    model, agent = expert()

    def consult(state):
        return agent.invoke(state)

    def ask_again(state):
        return {"messages": ["Sure?"]}

    builder = StateGraph(MessagesState).add_sequence([consult, ask_again]).add_edge(START, "consult")
    builder.add_conditional_edges("ask_again", lambda state: "consult" if len(model.prompts) < 2 else END)
    say(with_memory(builder.compile(InMemorySaver()), memory), "What is the door code?")
    assert "ZQ41" in model.prompts[0][0].text
    assert texts(model.prompts[1]) == [*texts(model.prompts[0]), "Okay.", "Sure?"]


@pytest.mark.parametrize("placement", ["exchange", "user", "system", "inline"])
@pytest.mark.parametrize("is_erased", [False, True])
def test_a_paused_one_keeps_what_was_recalled_for_it_unless_that_is_erased(memory, placement, is_erased):
    memory.add([HumanMessage("The door code is ZQ41")], session_id="other", user_id="u")
    memory.add([HumanMessage("The door is green")], session_id="third", user_id="u")
    model, agent = expert(interrupt_before=["model"])
    chat = with_memory(one_node(with_the_messages(agent), InMemorySaver()), memory, placement=placement)
    say(chat, "What is the door code?")
    if is_erased:
        memory.forget(session_id="other")
    chat.invoke(None, thread())
    assert ("ZQ41" in repr(model.prompts[-1])) != is_erased and "door code?" in model.prompts[-1][-1].text
    assert repr(texts(model.prompts[-1])).count("green") == 1
    assert_valid(model.prompts[-1])


@pytest.mark.parametrize("calling", [with_the_messages, with_their_text, lambda agent: agent])
@pytest.mark.parametrize("pause", ["dynamic", "static"])
def test_a_paused_one_goes_on_with_its_call_and_without_the_erased_turn(memory, calling, pause):
    @tool
    def pay(amount: int) -> str:
        """Pay."""
        return f"Paid {amount}, {interrupt('Sure?') if pause == 'dynamic' else 'yes'}"

    def reply(messages):
        return calls("pay", amount=5) if messages[-1].text == "Pay it" else "Okay."

    model, agent = react(reply, tools=[pay], checkpointer=True, interrupt_before=["tools"] * (pause == "static"))
    chat = with_memory(one_node(calling(agent), InMemorySaver()), memory)
    say(chat, "My code is ZQ41", "Later", "Pay it")
    forget(memory, "My code is ZQ41")
    chat.invoke(Command(resume="yes") if pause == "dynamic" else None, thread())
    assert texts(model.prompts[-1]) == ["Later", "Okay.", "Pay it", "", "Paid 5, yes"]
    say(chat, "Now")
    assert "ZQ41" not in repr(model.prompts[-1])
    assert_valid(model.prompts[-1])


def test_a_paused_one_loses_its_request_if_the_session_has_gone(memory):
    model, agent = react(
        lambda messages: calls("confirm") if len(messages) == 1 else "Okay.", tools=[confirm], checkpointer=True
    )
    chat = with_memory(one_node(in_other_words(agent), InMemorySaver()), memory)
    say(chat, "My code is ZQ41")
    memory.forget(session_id="s")
    chat.invoke(Command(resume="yes"), thread())
    assert len(model.prompts) == 2 and "ZQ41" not in repr(model.prompts[-1])
    assert_valid(model.prompts[-1])


def confirm_once(model_reply):
    """A subagent whose `confirm` tool pauses, and the tool that consults it."""

    model, agent = react(model_reply, tools=[confirm], checkpointer=True)

    @tool
    def consult(request: str) -> str:
        """Ask the expert."""
        return agent.invoke({"messages": [request]})["messages"][-1].text

    return model, consult


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
def test_a_paused_subagent_keeps_its_task_although_the_state_was_updated(memory, front_end):
    def reply(messages):
        return "Done." if messages[-1].type == "tool" else calls("consult", request=f"Task: {messages[-1].text}")

    model, consult = confirm_once(lambda messages: calls("confirm") if "Pay" in messages[-1].text else "Okay.")
    chat = with_front_end(front_end, StandInModel(reply=reply), memory, (), {}, [consult], InMemorySaver())
    say(chat, "My code is ZQ41", "Pay it")
    forget(memory, "My code is ZQ41")
    chat.update_state(thread(), {"messages": []})
    chat.invoke(Command(resume="yes"), thread())
    assert texts(model.prompts[-1]) == ["Task: Pay it", "", "yes"]


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
def test_a_subagent_remembers_the_rest_of_a_turn_that_was_paused_during_an_erasure(memory, front_end):
    def reply(messages):
        if messages[-1].type == "human":
            return calls("confirm") if messages[-1].text == "Go" else "Done."
        step = sum(message.type == "tool" for message in messages)
        return calls("consult", request=f"Step {step}") if step < 4 else "Done."

    model, consult = confirm_once(lambda _: "Okay.")
    chat = with_front_end(front_end, StandInModel(reply=reply), memory, (), {}, [confirm, consult], InMemorySaver())
    say(chat, "My code is ZQ41", "Go")
    forget(memory, "My code is ZQ41")
    chat.invoke(Command(resume="yes"), thread())
    assert texts(model.prompts[-1]) == ["Step 1", "Okay.", "Step 2", "Okay.", "Step 3"]


def test_a_paused_one_keeps_all_that_it_has_done_in_this_turn(memory):
    def draft(state):
        return {"messages": [("ai", "A draft"), ("user", "A critique")]}

    def rewrite(state):
        if state["messages"][-3].text == "Task: An essay":
            interrupt("Sure?")
        shown.append(texts(state["messages"]))
        return {"messages": [("ai", "Rewritten")]}

    shown = []
    inner = StateGraph(MessagesState).add_sequence([draft, rewrite]).add_edge(START, "draft").compile(checkpointer=True)
    chat = with_memory(one_node(in_other_words(inner), InMemorySaver()), memory)
    say(chat, "My code is ZQ41", "An essay")
    forget(memory, "My code is ZQ41")
    chat.invoke(Command(resume="yes"), thread())
    assert shown[-1] == ["Task: An essay", "A draft", "A critique"]


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("is_erased", [False, True])
def test_a_search_that_ended_beside_a_paused_call_is_followed(memory, front_end, is_inner, is_erased):
    @tool
    def consult() -> str:
        """Ask the expert."""
        return agent.invoke({"messages": ["Look it up"]})["messages"][-1].text

    def reply(messages):
        both = [call("search_memory", query="door code"), call("confirm")]
        return "Okay." if messages[-1].type == "tool" else AIMessage("", tool_calls=both)

    memory.add([HumanMessage("The door code is ZQ41")], session_id="other", user_id="u")
    tools = [*memory_tools(memory), confirm]
    model, agent = react(reply, tools=tools, checkpointer=True)
    outer = StandInModel(reply=lambda messages: "Done." if messages[-1].type == "tool" else calls("consult"))
    outer, tools = (outer, [consult]) if is_inner else (model, tools)
    chat = with_front_end(front_end, outer, memory, (), {"placement": "none"}, tools, InMemorySaver())
    say(chat, "Look it up")
    if is_erased:
        memory.forget(session_id="other")
    chat.invoke(Command(resume="yes"), thread())
    assert model.prompts[-1][-1].type == "tool" and ("ZQ41" in repr(model.prompts[-1])) != is_erased
    assert_valid(model.prompts[-1])


@pytest.mark.parametrize("channel", ["appended", "deltas", "snapshots"])
@pytest.mark.parametrize("form", [str, lambda text: ("user", text), lambda text: {"role": "user", "content": text}])
def test_a_request_may_be_saved_in_any_form(memory, channel, form):
    def answer(state):
        shown.append(repr(state["messages"]))
        return {"messages": [AIMessage(f"Reply {len(shown)}")]}

    def delegate(state):
        return {"messages": inner.invoke({"messages": [form(state["messages"][-1].text)]})["messages"][-1:]}

    shown, inner = [], one_node(answer, True, TypedDict("Inner", {"messages": CHANNELS[channel]()}))
    chat = with_memory(one_node(delegate, InMemorySaver()), memory)
    say(chat, "My code is ZQ41", "Later")
    forget(memory, "My code is ZQ41")
    say(chat, "Now", "Last")
    assert ["ZQ41" in text for text in shown] == [True, True, False, False]
    assert re.findall(r"Later|Now|Last|Reply \d", shown[-1]) == ["Later", "Reply 2", "Now", "Reply 3", "Last"]


def test_data_that_only_looks_like_messages_stays(memory):
    data = {
        "reviews": [{"role": "user", "content": "Great", "stars": 5}, {"role": "admin", "content": "Thanks"}],
        "pairs": [["apples", "three"]],
        "lines": ["Began"],
    }

    def work(state):
        shown.append(state)
        return {} if "reviews" in state else data

    def delegate(state):
        inner.invoke({})
        return {"messages": [("ai", "Okay.")]}

    lines = Annotated[list, DeltaChannel(lambda lines, writes: sum(writes, lines))]
    shown, inner = [], one_node(work, True, TypedDict("Inner", {"reviews": list, "pairs": list, "lines": lines}))
    chat = with_memory(one_node(delegate, InMemorySaver()), memory)
    say(chat, "My code is ZQ41")
    forget(memory, "My code is ZQ41")
    say(chat, "Now")
    assert shown[-1] == data


@pytest.mark.parametrize("waits", ["a finished subgraph's list", "the argument of a Send"])
@pytest.mark.parametrize("calling", [with_the_messages, in_other_words])
def test_copies_that_wait_in_a_paused_step_are_revised_at_each_resume(memory, waits, calling):
    def confirm(state):
        if state["messages"][-1].text.endswith("Pay"):
            interrupt("Sure?")
            interrupt("Quite sure?")
        shown.append(texts(state["messages"]))

    def answer(state):
        shown.append(texts(state["messages"]))
        return {"messages": [("ai", "Okay.")]}

    shown, builder = [], StateGraph(MessagesState).add_sequence([confirm, answer])
    if waits == "the argument of a Send":
        builder.add_conditional_edges(START, lambda state: [Send("confirm", state)])
    else:
        builder.add_node("beside", one_node(lambda state: {}, None)).add_edge(START, "beside")
        builder.add_edge(START, "confirm")
    chat = with_memory(one_node(calling(builder.compile(checkpointer=True)), InMemorySaver()), memory)
    say(chat, "My code is ZQ41", "Later", "Pay")
    forget(memory, "My code is ZQ41")
    for _ in range(2):
        chat.invoke(Command(resume="yes"), thread())
    assert shown[4:] == [["Later", "Okay.", "Pay"] if calling is with_the_messages else ["Task: Pay"]] * 2


def test_a_failure_of_the_memory_is_reported_and_made_good_by_the_next_turn(tmp_path):
    class Failing(runpy.run_path(ROOT / "examples/own_backend.py")["JsonFileBackend"]):
        def __getattribute__(self, name):
            if is_down.is_set():
                raise OSError
            return super().__getattribute__(name)

    def delegate(state):
        if state["messages"][-1].text == "Now":
            is_down.set()
        agent.invoke({"messages": [f"Task: {state['messages'][-1].text}"]})
        is_down.clear()
        return {"messages": [("ai", "Done.")]}

    is_down = threading.Event()
    (model, agent), memory = expert(), SimpleMemory(Failing(tmp_path / "memory.json"))
    chat = with_memory(one_node(delegate, InMemorySaver()), memory)
    say(chat, "My code is ZQ41")
    forget(memory, "My code is ZQ41")
    assert "OSError" in say(chat, "Now")["memory_report"]["errors"][0]
    say(chat, "Last")
    assert texts(model.prompts[-1]) == ["Task: Last"]


def test_an_entrypoint_that_saves_a_dict_is_followed(memory):
    @entrypoint(checkpointer=True)
    def inner(text, previous=None):
        messages = [*(previous or {}).get("messages", []), HumanMessage(text)]
        shown.append(texts(messages))
        return {"messages": [*messages, AIMessage("Okay.")]}

    def delegate(state):
        return {"messages": inner.invoke(state["messages"][-1].text)["messages"][-1:]}

    shown, chat = [], with_memory(one_node(delegate, InMemorySaver()), memory)
    say(chat, "My code is ZQ41", "Later")
    forget(memory, "My code is ZQ41")
    say(chat, "Now")
    assert shown[1:] == [["My code is ZQ41", "Okay.", "Later"], ["Later", "Okay.", "Now"]]


def test_more_nested_wraps_at_once_than_there_are_threads():
    class Gathering(InMemorySaver):
        """Holds the reads of inner threads until they have taken every thread that async calls share."""

        async def aget_tuple(self, config):
            if (saved := self.get_tuple(config)) and config["configurable"].get("checkpoint_ns"):
                readers.add(config["configurable"]["thread_id"])
                if len(readers) >= 64:
                    is_full.set()
                await is_full.wait()
            return saved

    async def consult(state):
        arrived.append(True)
        if len(arrived) == 140:
            have_arrived.set()
        if len(arrived) > 70:
            await have_arrived.wait()
        return await inner.ainvoke({"messages": ["Hello"]})

    async def run():
        for _ in range(2):
            turns = [chat.ainvoke({"messages": ["Hello"]}, thread(f"t{number}")) for number in range(70)]
            results = await asyncio.wait_for(asyncio.gather(*turns), 120)
        return results

    readers, arrived, is_full, have_arrived = set(), [], asyncio.Event(), asyncio.Event()
    inner = with_memory(one_node(lambda state: {"messages": [("ai", "Okay.")]}, True), SimpleMemory())
    chat = with_memory(one_node(consult, Gathering()), SimpleMemory())
    assert {result["messages"][-1].text for result in asyncio.run(run())} == {"Okay."}


def test_a_replay_does_not_bring_it_back(memory):
    model, agent = expert()
    chat = with_memory(one_node(with_their_text(agent), InMemorySaver()), memory)
    say(chat, "My code is ZQ41", "Later", "Now")
    before_the_node = next(state for state in chat.get_state_history(thread()) if state.next == ("node",))
    forget(memory, "My code is ZQ41")
    chat.invoke(None, before_the_node.config)
    assert len(model.prompts) == 4 and texts(model.prompts[-1]) == ["Later", "Okay.", "Now"]


def test_it_is_followed_inside_a_wrap_that_is_itself_a_subgraph(memory):
    model, agent = expert()
    chat = one_node(with_memory(one_node(with_their_text(agent), None), memory), InMemorySaver())
    for text in ("First", "My code is ZQ41", "Now"):
        if text == "Now":
            memory.undo("t")
        chat.invoke({"messages": [text]}, thread())
    assert texts(model.prompts[-1]) == ["First", "Okay.", "Now"]


def test_a_graph_that_has_the_two_nodes_is_wrapped_with_memory_off_for_this(memory):
    class State(MessagesState):
        session_id: str
        user_id: str

    model, agent = expert()
    steps = [("recall", MemoryRecall(memory)), ("agent", agent), ("store", MemoryStore(memory))]
    wired = StateGraph(State).add_sequence(steps).add_edge(START, "recall").compile(InMemorySaver())
    chat = with_memory(wired, memory, enabled=False)
    say(chat, "First", "My code is ZQ41", "Later")
    forget(memory, "My code is ZQ41")
    say(chat, "Now")
    assert texts(model.prompts[-1]) == ["First", "Okay.", "Later", "Okay.", "Now"]


def test_one_that_a_newer_release_saved_is_refused(memory):
    chat = with_memory(one_node(with_their_text(expert()[1]), saver := InMemorySaver()), memory)
    say(chat, "First")
    saved = saver.get_tuple(thread(checkpoint_ns="node"))
    saver.put(saved.config, saved.checkpoint, {**saved.metadata, "conversational_inner_0": "[99]"}, {})
    with pytest.raises(StorageError, match="newer release"):
        say(chat, "Now")


def test_with_nothing_erased_it_runs_and_saves_as_it_does_bare():
    def run(wrap):
        model, agent = expert()
        builder = StateGraph(MessagesState).add_node("node", in_other_words(agent)).add_edge(START, "node")
        chat = wrap(builder.add_edge("node", END).compile(saver := InMemorySaver()))
        say(chat, "First", "Later", "Now")
        saved = [item.checkpoint["channel_values"] for item in saver.list(thread(checkpoint_ns="node"))]
        return list(map(texts, model.prompts)), [texts(values.get("messages", [])) for values in saved]

    assert run(lambda graph: with_memory(graph, SimpleMemory())) == run(lambda graph: graph)
