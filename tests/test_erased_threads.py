"""A thread never shows the model what the memory has erased or edited."""

import asyncio
import io
import runpy
import threading
from typing import Annotated, TypedDict

import pytest
from helpers import (
    FRONT_ENDS,
    ROOT,
    WordHash,
    ask,
    assert_valid,
    call,
    echo,
    exchange,
    find,
    react,
    say,
    seen,
    texts,
    thread,
    weather,
    with_front_end,
)
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, convert_to_messages
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Command

from conversational import SessionOwnerError, SimpleMemory, VectorMemory, memory_tools, with_memory
from conversational.testing import StandInModel

JsonFileBackend = runpy.run_path(ROOT / "examples/own_backend.py")["JsonFileBackend"]
APPROVE = Command(resume={"decisions": [{"type": "approve"}] * 2})
WITH_TOOLS = ["wrapper", "middleware"]


@pytest.fixture
def memory():
    with VectorMemory(embedder=WordHash(256), related_cosine=0.3) as memory:
        yield memory


@pytest.fixture(params=FRONT_ENDS)
def front_end(request):
    return request.param


@pytest.fixture
def build(front_end, memory):
    def build(reply=lambda messages: "Okay.", *middleware, memory=memory, tools=(weather,), **options):
        model = StandInModel(reply=reply)
        return model, with_front_end(front_end, model, memory, middleware, options, tools, InMemorySaver())

    return build


def everything(model):
    """The last prompt, with its tool calls."""
    return repr(model.prompts[-1])


ERASURES = {
    "message": lambda memory, hit: memory.forget(session_id="s", message_id=hit.message.id),
    "turn": lambda memory, hit: memory.forget(turn_id=hit.turn_id),
    "before": lambda memory, hit: memory.forget(user_id="u", before=find(memory, "Later").at),
    "where": lambda memory, hit: memory.forget(user_id="u", where={"topic": "door"}),
    "edit": lambda memory, hit: memory.edit(hit.message.id, "No code", session_id="s"),
}


@pytest.mark.parametrize("how", ERASURES)
@pytest.mark.parametrize("enabled", [True, False])
def test_an_erased_message_leaves_the_prompt_and_the_rest_stays(build, memory, how, enabled):
    model, chat = build()
    say(chat, "My code is ZQ41", memory_options={"metadata": {"topic": "door"}})
    say(chat, "Later")
    say(chat, "Off the record", memory_options={"store": False})
    ERASURES[how](memory, find(memory, "My code is ZQ41"))
    for question in ("My code?", "And now?"):
        say(chat, question, memory_options={"enabled": enabled})
        assert "ZQ41" not in everything(model) and ("No code" in seen(model)) == (how == "edit")
        assert [seen(model).count(text) for text in ("Later", "Off the record")] == [1, 1]
        assert_valid(model.prompts[-1])


@pytest.mark.parametrize("scope", [{"session_id": "s"}, {"user_id": "u"}])
def test_a_forgotten_session_leaves_nothing_of_its_thread_and_can_begin_again(build, memory, scope):
    model, chat = build()
    say(chat, "My code is ZQ41")
    say(chat, "Unstored ZQ41", memory_options={"store": False})
    memory.forget(**scope)
    say(chat, "One", "Two")
    assert texts(model.prompts[-1]) == ["One", "Okay.", "Two"]


def test_an_undone_turn_takes_its_tool_calls_along_and_other_turns_keep_theirs(build, memory):
    model, chat = build(echo)
    say(chat, "The weather?", "The weather at ZQ41?")
    memory.undo("s")
    say(chat, "Thanks")
    assert [message.type for message in model.prompts[-1]] == ["human", "ai", "tool", "tool", "ai", "human"]
    assert "ZQ41" not in everything(model)


def test_a_second_edit_is_followed_too(build, memory):
    model, chat = build()
    say(chat, "I live in Ghent")
    message = find(memory, "I live in Ghent").message
    for city in ("Porto", "Oslo"):
        memory.edit(message.id, f"I live in {city}", session_id="s")
        say(chat, "Hello")
        assert [text for text in texts(model.prompts[-1]) if "live" in text] == [f"I live in {city}"]


def test_what_max_messages_trims_stays_in_the_thread(build):
    model, chat = build(memory=SimpleMemory(max_messages=2))
    say(chat, "One", "Two", "Three")
    assert texts(model.prompts[-1])[::2] == ["One", "Two", "Three"]


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "six methods"])
def test_an_erasure_by_another_worker_is_followed(build, kind, request, tmp_path):
    def opened():
        if kind == "six methods":
            return SimpleMemory(JsonFileBackend(tmp_path / "log.json"))
        return SimpleMemory(request.getfixturevalue(kind.replace("sqlite", "db")))

    with opened() as own, opened() as other:
        model, chat = build(memory=own)
        say(chat, "My code is ZQ41", "Later")
        other.forget(turn_id=find(other, "My code is ZQ41").turn_id)
        say(chat, "Now")
        assert texts(model.prompts[-1]) == ["Later", "Okay.", "Now"]
        other.dump(file := io.StringIO())
        assert '"pin"' not in file.getvalue() and other.pins(session_id="s", user_id="u") == {}


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("session", ["s", "other"])
def test_a_reply_that_repeats_what_was_erased_meanwhile_is_not_shown_again(build, memory, session, store):
    def reply(messages):
        if messages[-1].text != "What is my code?":
            return "Okay."
        assert "ZQ41" in repr(messages)
        memory.forget(turn_id=find(memory, "My code is ZQ41").turn_id)
        return "It is ZQ41"

    model, chat = build(reply, short_term_messages=0)
    say(chat, "My code is ZQ41", session=session, name="t" if session == "s" else "another")
    say(chat, "What is my code?", memory_options={"store": store})
    say(chat, "Thanks")
    assert "ZQ41" not in everything(model) + str(memory.history("s"))
    assert_valid(model.prompts[-1])


def test_what_is_erased_while_the_query_is_embedded_is_not_shown(build):
    embedder = WordHash()
    with VectorMemory(embedder=embedder) as memory:
        model, chat = build(memory=memory)
        exchange(memory, "In the window: ZQ41", user_id="u")
        say(chat, "In the thread: ZQ41")
        memory.pin("code", "Pinned: ZQ41", user_id="u")
        memory.flush()

        def erase(texts):
            if texts == ["Hello"] and memory.unpin("code", user_id="u"):
                threading.Event().wait(0.05)  # The window is read meanwhile.
                memory.forget(session_id="s", before="2999-01-01")

        embedder.before = lambda texts: threading.Event().wait(0.01)  # A quick embedder is not given a thread.
        memory.search("slow", user_id="u")
        embedder.before = erase
        say(chat, "Hello")
        assert texts(model.prompts[-1]) == ["Hello"]


@pytest.mark.parametrize("front_end", WITH_TOOLS)
def test_a_paused_turn_goes_on_without_what_was_erased(build, memory):
    model, chat = build(echo, HumanInTheLoopMiddleware({"weather": True}))
    say(chat, "My code is ZQ41", "The weather?")
    memory.undo("s")
    chat.invoke(APPROVE, thread())
    assert "ZQ41" not in everything(model) and texts(memory.history("s")) == ["The weather?", "Re: Sunny in Rome"]
    assert_valid(model.prompts[-1])


@pytest.mark.parametrize("front_end", WITH_TOOLS)
def test_a_paused_turn_of_a_forgotten_session_is_not_stored(build, memory):
    model, chat = build(echo, HumanInTheLoopMiddleware({"weather": True}))
    say(chat, "Hello", "The weather at ZQ41?")
    memory.forget(user_id="u")
    chat.invoke(APPROVE, thread())
    assert "ZQ41" not in everything(model) and memory.count("s") == 0
    say(chat, "Again")
    assert texts(model.prompts[-1]) == ["Again"]


@pytest.mark.parametrize("front_end", WITH_TOOLS)
@pytest.mark.parametrize("summarised_first", [False, True])
def test_no_summary_keeps_what_was_erased(build, memory, summarised_first):
    copier = StandInModel(reply=lambda messages: messages[-1].text)
    model, chat = build(
        lambda _: "Okay.", SummarizationMiddleware(copier, trigger=("messages", 6), keep=("messages", 1))
    )
    say(chat, "My code is ZQ41", "Two", "Three", *["Four"] * summarised_first)
    assert bool(copier.prompts) == summarised_first
    memory.forget(turn_id=find(memory, "My code is ZQ41").turn_id)
    model.prompts.clear(), copier.prompts.clear()
    say(chat, *"ABCDEF")
    assert "ZQ41" not in repr(model.prompts + copier.prompts) and "summary" in seen(model)


def calling(*calls):
    """Makes each call in turn, when the user's message starts with its tool's name."""

    def reply(messages):
        last = messages[-1]
        wanted = [item for item in calls if last.type == "human" and last.text.startswith(item[0])]
        return AIMessage("", tool_calls=[call(wanted[0][0], **wanted[0][1])]) if wanted else "Okay."

    return reply


@pytest.mark.parametrize("front_end", WITH_TOOLS)
def test_the_forget_tool_clears_the_thread_of_the_message_and_of_the_request(build, memory):
    model, chat = build(calling(("forget_memory", {"query": "ZQ41"})), tools=memory_tools(memory, allow_forget=True))
    say(chat, "My code is ZQ41", "Later", "forget_memory ZQ41", "Thanks")
    assert texts(model.prompts[-1]) == ["Later", "Okay.", "Thanks"]


@pytest.mark.parametrize("front_end", WITH_TOOLS)
def test_a_search_result_is_not_stored_and_is_shown_only_while_it_holds(build, memory):
    reply = calling(("search_memory", {"query": "door code"}))
    model, chat = build(reply, tools=memory_tools(memory), store_tool_messages=True, long_term_messages=0)
    exchange(memory, "The door code is ZQ41", session_id="old", user_id="u")
    say(chat, "search_memory", "Thanks")
    assert "ZQ41" in seen(model) and "ZQ41" not in str(memory.history("s"))
    memory.forget(session_id="old")
    say(chat, "Again")
    assert "ZQ41" not in everything(model) and "ZQ41" not in str(memory.search("door code", user_id="u"))
    assert_valid(model.prompts[-1])


def test_a_search_result_that_an_earlier_release_stored_is_not_recalled(memory):
    asked = call("search_memory", query="door")
    result = 'Earlier messages, oldest first:\n- [2024-05-24] user: "The door code is ZQ41"'
    tool = {"role": "tool", "content": result, "tool_call_id": asked["id"], "name": "search_memory"}
    memory.add(["Look", AIMessage("", tool_calls=[asked]), tool, ("assistant", "Okay.")], session_id="s")
    assert "ZQ41" not in repr(memory.recall("door code", session_id="s")) + repr(memory.search("door", session_id="s"))
    assert "ZQ41" in str(memory.history("s"))


class Prefixing(SimpleMemory):
    """It also builds what it returns anew, and gives its messages no ids."""

    def recall(self, query, *, session_id, user_id=None, **options):
        recall = super().recall(query, session_id=f"acme/{session_id}", user_id=user_id, **options)
        return type(recall)(history=recall.history)

    def add(self, messages, *, session_id, user_id=None, at=None):
        pairs = [(message.type, message.text) for message in convert_to_messages(messages)]
        return super().add(pairs, session_id=f"acme/{session_id}", user_id=user_id)


def test_a_subclass_that_renames_sessions_keeps_no_reply_that_quotes_what_was_forgotten(build):
    memory = Prefixing()
    exchange(memory, "My code is ZQ41", user_id="u")
    _, chat = build(lambda _: memory.undo("acme/s") and "It is ZQ41", memory=memory)
    say(chat, "My code?")
    assert texts(memory.history("acme/s")) == ["My code?"]


def test_a_subclass_that_renames_sessions_and_messages_has_its_threads_followed(build):
    model, chat = build(memory=(memory := Prefixing()))
    say(chat, "My code is ZQ41", "Later")
    memory.edit(find(memory, "My code is ZQ41").message.id, "No code", session_id="acme/s")
    say(chat, "Now")
    assert texts(model.prompts[-1]) == ["No code", "Okay.", "Later", "Okay.", "Now"]


def plain_dicts(model):
    class State(TypedDict):
        messages: Annotated[list, lambda old, new: old + new]

    def node(state):
        return {"messages": [{"role": "assistant", "content": model.invoke(state["messages"]).text}]}

    return StateGraph(State).add_node(node).add_edge(START, "node").compile(InMemorySaver()), {}


def keyed_history(model):
    class State(TypedDict):
        question: str
        answer: str
        history: Annotated[list, add_messages]

    def node(state):
        reply = model.invoke([*state["history"], HumanMessage(state["question"])])
        return {"answer": reply.text, "history": [HumanMessage(state["question"]), reply]}

    graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(InMemorySaver())
    return graph, {"input_key": "question", "output_key": "answer", "history_key": "history"}


def functional(model):
    @entrypoint(checkpointer=InMemorySaver())
    def agent(input, *, previous=None):
        messages = add_messages((previous or {}).get("messages", []), input["messages"])
        return {"messages": [*messages, model.invoke(messages)]}

    return agent, {}


def chat_model(model):
    return model, {"checkpointer": InMemorySaver()}


@pytest.mark.parametrize("make", [plain_dicts, keyed_history, functional, chat_model])
def test_other_kinds_of_agent_are_followed(make, memory):
    model = StandInModel(reply=lambda messages: f"Reply {len(model.prompts)}")
    agent, options = make(model)
    chat = with_memory(agent, memory, **options)
    for text in ("My code is ZQ41", "Later", "Now", "Last"):
        if text == "Now":
            memory.forget(turn_id=find(memory, "My code is ZQ41").turn_id)
        input = {"messages": [{"role": "user", "content": text}], "question": text}
        chat.invoke({**input, "session_id": "s", "user_id": "u"}, thread())
    assert texts(model.prompts[-1]) == ["Later", "Reply 2", "Now", "Reply 3", "Last"]
    assert "ZQ41" not in repr(model.prompts[-2])


def test_an_enclosing_graphs_thread_is_followed(memory):
    model, agent = react(lambda _: "Okay.")
    outer = StateGraph(MessagesState).add_node("inner", with_memory(agent, memory)).add_edge(START, "inner")
    chat = outer.compile(InMemorySaver())
    for text in ("My code is ZQ41", "Now"):
        memory.undo("t")
        chat.invoke({"messages": [text]}, thread())
    assert texts(model.prompts[-1]) == ["Now"]


def around(subgraph):
    return StateGraph(MessagesState).add_node("inner", subgraph).add_edge(START, "inner").compile(InMemorySaver())


@pytest.mark.parametrize("how", ERASURES)
@pytest.mark.parametrize("enabled", [True, False])
def test_a_subgraph_with_a_thread_of_its_own_is_followed(memory, how, enabled):
    model, agent = react(echo, checkpointer=True)
    chat = with_memory(around(agent), memory)
    say(chat, "The weather at ZQ41?", memory_options={"metadata": {"topic": "door"}})
    say(chat, "Later")
    for hit in memory.browse(user_id="u", where={"topic": "door"}):  # The reply repeats the code.
        ERASURES[how](memory, hit)
    for question in ("My code?", "And now?"):
        say(chat, question, memory_options={"enabled": enabled})
        assert "ZQ41" not in everything(model) and ("No code" in seen(model)) == (how == "edit")
        assert texts(model.prompts[-1]).count("Later") == 1
        assert_valid(model.prompts[-1])


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_subgraph_that_missed_some_turns_drops_what_was_erased_and_keeps_its_other_messages(memory, asynchronous):
    def route(state):
        return END if state["messages"][-1].text == "Elsewhere" else "inner"

    def keep_the_latest(state):
        return {"messages": [RemoveMessage(message.id) for message in state["messages"][:-2]]}

    model, agent = react(lambda _: "Okay.", checkpointer=True)
    builder = StateGraph(MessagesState).add_sequence([("inner", agent), keep_the_latest])
    graph = builder.add_conditional_edges(START, route).compile(InMemorySaver())
    chat = with_memory(graph, memory, placement="none")
    say(chat, "First", "My code is ZQ41", "Later")
    memory.forget(turn_id=find(memory, "My code is ZQ41").turn_id)
    say(chat, "Elsewhere")
    last = ask("Now", user_id="u"), thread()
    asyncio.run(chat.ainvoke(*last)) if asynchronous else chat.invoke(*last)
    assert texts(model.prompts[-1]) == ["First", "Okay.", "Later", "Okay.", "Elsewhere", "Now"]


@pytest.mark.parametrize("checkpointer", [None, True])
def test_a_subgraphs_summary_goes_although_the_thread_still_has_the_message(memory, checkpointer):
    summariser = StandInModel(reply=lambda messages: "ZQ41" if "ZQ41" in repr(messages) else "Small talk")
    middleware = [SummarizationMiddleware(summariser, trigger=("messages", 4), keep=("messages", 1))]
    model, agent = react(lambda _: "Okay.", middleware=middleware, checkpointer=checkpointer)
    chat = with_memory(around(agent), memory)
    say(chat, "My code is ZQ41", "Later", "Still later")
    assert "ZQ41" in model.prompts[-1][0].text
    memory.forget(turn_id=find(memory, "My code is ZQ41").turn_id)
    for question in ("Now", "Last"):
        say(chat, question)
        assert "ZQ41" not in everything(model) + everything(summariser)


def test_an_earlier_checkpoint_is_followed(memory):
    model, agent = react(lambda _: "Okay.", checkpointer=InMemorySaver())
    chat = with_memory(agent, memory)
    say(chat, "My code is ZQ41")
    earlier = chat.get_state(thread()).config
    memory.undo("s")
    say(chat, "Later")
    chat.invoke(ask("Back", user_id="u"), earlier)
    assert texts(model.prompts[-1]) == ["Back"]


def test_a_chain_of_response_ids_is_broken_so_that_the_provider_drops_it_too(build, memory):
    model, chat = build(lambda messages: AIMessage("Okay.", response_metadata={"id": f"resp_{len(model.prompts)}"}))
    say(chat, "My code is ZQ41", "Later")
    memory.forget(turn_id=find(memory, "My code is ZQ41").turn_id)
    say(chat, "Now")
    assert "resp_" not in everything(model)
    say(chat, "Last")
    assert "resp_3" in everything(model)


def test_an_id_that_a_client_uses_again_after_an_erasure_is_a_new_message(build, memory):
    model, chat = build()
    for name, text in (("first", "Old"), ("second", "New")):
        memory.forget(session_id="s")
        chat.invoke({"messages": [HumanMessage(text, id="1")], "session_id": "s", "user_id": "u"}, thread(name))
    say(chat, "Now", name="second")
    assert texts(model.prompts[-1]) == ["New", "Okay.", "Now"]


@pytest.mark.parametrize("front_end", WITH_TOOLS)
def test_an_erasure_behind_a_pause_that_is_never_resumed(build, memory):
    model, chat = build(echo, HumanInTheLoopMiddleware({"weather": True}))
    say(chat, "My code is ZQ41", "How is the weather?")
    memory.undo("s")
    say(chat, "Hello")
    assert_valid(model.prompts[-1])
    assert "ZQ41" not in everything(model)


def test_a_replay_of_an_input_does_not_bring_it_back(memory):
    model, agent = react(lambda messages: "Okay.", checkpointer=InMemorySaver())
    chat = with_memory(agent, memory)
    say(chat, "Hello", "My code is ZQ41")
    start = next(state for state in chat.get_state_history(thread()) if state.next == (START,))
    memory.forget(user_id="u")
    chat.invoke(None, start.config)
    say(chat, "Hello again")
    assert "ZQ41" not in repr([model.prompts[-2:], memory.history("s")])


def test_a_bare_agents_thread_follows_history_that_was_added_without_its_ids(memory):
    model, agent = react(lambda messages: "Okay.", checkpointer=InMemorySaver())
    agent.invoke({"messages": [("user", "My code is ZQ41")]}, thread("s"))
    exchange(memory, "My code is ZQ41", user_id="u")
    chat = with_memory(agent, memory)
    with pytest.raises(SessionOwnerError):
        chat.invoke(ask("Hello", "theirs", user_id="v"), thread("s"))
    say(chat, "Hello", name="s")
    memory.forget(session_id="s", message_id=find(memory, "My code is ZQ41").message.id)
    say(chat, "Hello again", name="s")
    assert "ZQ41" not in everything(model) and "Hello" in texts(model.prompts[-1])


def test_chat_forget_deletes_the_thread_of_a_message_that_the_memory_has_lost_already(memory):
    chat = with_memory(react()[1], memory, checkpointer=InMemorySaver())
    say(chat, "My code is ZQ41")
    filters = {"session_id": "s", "message_id": find(memory, "My code is ZQ41").message.id}
    assert (memory.forget(**filters), chat.forget(**filters)) == (1, 0)
    assert list(chat.get_state_history(thread())) == []


def test_a_refused_calls_message_is_neither_shown_nor_stored(build, memory):
    model, chat = build()
    say(chat, "Hello")
    with pytest.raises(SessionOwnerError):
        chat.invoke(ask("Theirs is ZQ41", user_id="v"), thread())
    say(chat, "Hello again")
    assert "ZQ41" not in everything(model) + repr(memory.history("s"))


def test_an_applications_own_forget_memory_is_an_ordinary_tool(build, memory):
    def forget_memory() -> str:
        """Clear a cache."""
        return "Cleared."

    model, chat = build(
        lambda messages: AIMessage("", tool_calls=[call("forget_memory")]) if messages[-1].text == "Go" else "Okay.",
        tools=[forget_memory],
    )
    say(chat, "Go", "Next")
    assert "Cleared." in texts(model.prompts[-1]) and texts(memory.history("s")) == ["Go", "Okay.", "Next", "Okay."]
