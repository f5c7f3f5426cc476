"""The wrapper, the middleware and the nodes agree on what a turn is, and on whose it is."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import FRONT_ENDS, ask, call, echo, exchange, run_python, seen, texts, thread, weather, with_front_end
from langchain.agents.middleware import HumanInTheLoopMiddleware, before_model
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from langgraph_sdk.auth.types import StudioUser

from conversational import InvalidInputError, SessionOwnerError, SimpleMemory, memory_tools
from conversational.graph import ids
from conversational.testing import StandInModel


@pytest.fixture(params=FRONT_ENDS)
def front_end(request):
    return request.param


@pytest.fixture
def build(front_end, memory):
    def build(reply=echo, *middleware, saver=False, memory=memory, **options):
        model, saver = StandInModel(reply=reply), InMemorySaver() if saver else None
        return model, with_front_end(front_end, model, memory, middleware, options, checkpointer=saver)

    return build


def stored(memory):
    return texts(memory.history("s"))


def failing_once(reply=echo):
    failures = [RuntimeError("The model is down")]

    def answer(messages):
        if failures:
            raise failures.pop()
        return reply(messages)

    return answer


def test_a_transcript_resent_to_a_thread_is_not_doubled(build, memory):
    model, chat = build(saver=True)
    transcript = []
    for text in ("yes", "yes", "Three"):
        transcript.append(("user", text))
        chat.invoke({"messages": transcript, "session_id": "s"}, thread())
        assert texts(model.prompts[-1]) == [text for _, text in transcript]
        transcript.append(("assistant", f"Re: {text}"))
    assert stored(memory) == [text for _, text in transcript]


@pytest.mark.parametrize("retry", [ask("Question"), {"messages": [], "session_id": "s"}], ids=["asked again", "empty"])
def test_a_retry_on_a_thread_stores_the_question_once(build, memory, retry):
    model, chat = build(failing_once(), saver=True)
    exchange(memory, "Earlier")
    with pytest.raises(RuntimeError):
        chat.invoke(ask("Question"), thread())
    chat.invoke(retry, thread())
    assert texts(model.prompts[-1]) == ["Earlier", "Okay.", "Question"]
    assert stored(memory)[2:] == ["Question", "Re: Question"]


def test_a_greeting_needs_no_message(build, memory):
    _, chat = build(lambda messages: "Welcome!")
    exchange(memory, "Earlier")
    assert texts(chat.invoke({"messages": [], "session_id": "s"})["messages"]) == ["Welcome!"]
    assert stored(memory) == ["Earlier", "Okay.", "Welcome!"]


def test_what_is_said_beside_a_tool_call_is_stored(build, memory):
    replies = iter([AIMessage("Take the 7:42", tool_calls=[call("weather", city="Oslo")]), "Anything else?"])
    build(lambda messages: next(replies))[1].invoke(ask("Which train?"))
    assert stored(memory) == ["Which train?", "Take the 7:42", "Anything else?"]


def test_a_reused_id_with_other_words_is_another_message(build, memory):
    model, chat = build()
    for day in ("3rd", "9th", "9th"):
        chat.invoke({"messages": [HumanMessage(f"The party is on the {day}", id="41")], "session_id": "s"})
        assert "3rd" in seen(model)
    assert [text for text in stored(memory) if "Re:" not in text] == [
        f"The party is on the {d}" for d in ("3rd", "9th")
    ]


def test_two_turns_at_once_on_one_thread_are_both_found(build, memory):
    together = threading.Barrier(2)
    _, chat = build(lambda messages: ("code" in messages[-1].text and together.wait(30), "Okay.")[1], saver=True)
    chat.invoke(ask("Hello"), thread())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda code: chat.invoke(ask(f"A code is {code}"), thread()), (1111, 2222)))
    chat.invoke(ask("Later"), thread())
    assert [memory.search(code, session_id="s")[0].excerpt for code in ("1111", "2222")] == [
        "A code is 1111",
        "A code is 2222",
    ]


def test_a_resume_recalls_once_at_most(build, front_end):
    class Counting(SimpleMemory):
        recalls = 0

        def recall(self, *arguments, **options):
            self.recalls += 1
            return super().recall(*arguments, **options)

    def reply(messages):
        done = sum(message.type == "tool" for message in messages)
        return "Done" if done > 3 else AIMessage("", tool_calls=[call("weather", city="Rome" if done else "Oslo")] * 1)

    memory = Counting()
    guard = HumanInTheLoopMiddleware({"weather": {"allowed_decisions": ["approve"], "when": is_oslo}})
    _, chat = build(reply, guard, saver=True, memory=memory)
    chat.invoke(ask("Go"), thread())
    chat.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread(session_id="s"))
    assert stored(memory) == ["Go", "Done"] and memory.recalls == (1 if front_end == "nodes" else 2)


def is_oslo(request):
    return request.tool_call["args"]["city"] == "Oslo"


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
def test_a_call_denied_with_a_tool_message_keeps_its_question(front_end, memory):
    model = StandInModel(reply=echo)
    chat = with_front_end(front_end, model, memory, checkpointer=InMemorySaver(), interrupt_before=["tools"])
    calls = chat.invoke(ask("The weather?"), thread())["messages"][-1].tool_calls
    chat.invoke({"messages": [ToolMessage("Denied", tool_call_id=item["id"]) for item in calls]}, thread())
    assert stored(memory) == ["The weather?", "Re: Denied"]


def signed_in(login, **more):
    """The config as LangGraph's server makes it: `user_id` is the request's, or else the login."""
    return {"configurable": {"langgraph_auth_user_id": login, "user_id": login, **more}}


def test_a_signed_in_caller_cannot_name_another_user(build, memory):
    model, chat = build(trusted_callers=["backend"])
    chat.invoke(ask("My locker code is 7741", "hers"), signed_in("alice"))
    for input, config in (
        (ask("My locker code?"), signed_in("bob", user_id="alice")),
        (ask("Code?", user_id="alice"), signed_in("bob")),
    ):
        with pytest.raises(SessionOwnerError, match="trusted_callers"):
            chat.invoke(input, config)
    chat.invoke(ask("My locker code?"), signed_in("bob", user_id=None))
    assert "7741" not in seen(model)
    assert {session.session_id: session.user_id for session in memory.sessions()} == {"hers": "alice", "s": "bob"}


def test_a_trusted_caller_names_users_and_is_none_itself(build, memory):
    model, chat = build(trusted_callers=["backend"])
    chat.invoke(ask("My locker code is 7741", "one"), signed_in("backend"))
    chat.invoke(ask("My locker code?", "two"), signed_in("backend"))
    assert "7741" not in seen(model)
    chat.invoke(ask("Hello", "three", user_id="ann"), signed_in("backend"))
    chat.invoke(ask("Hello", "four"), signed_in("backend", user_id="ben"))
    assert [session.user_id for session in memory.sessions()] == ["ben", "ann", None, None]


def test_a_user_in_the_context_is_warned_of_once(build, caplog):
    ids._warn_of_context.cache_clear()
    _, chat = build()
    for _ in range(2):
        chat.invoke(ask("Hello"), context={"user_id": "u"})
    assert [("user_id" in record.message, record.levelno) for record in caplog.records] == [(True, logging.WARNING)]


def test_metadata_and_where_keep_agents_apart(build, memory):
    _, hr = build(metadata={"agent": "hr"})
    model, sales = build(metadata={"agent": "sales"}, where={"agent": "sales"}, profile=True)
    hr.invoke(ask("My salary is 50,000.", "hr", user_id="u"))
    sales.invoke(
        ask("What is my salary?", user_id="u"), {"configurable": {"memory_options": {"metadata": {"page": 2}}}}
    )
    assert "50,000" not in seen(model) and "sales" not in seen(model)
    assert [hit.metadata for hit in memory.browse(user_id="u")[::2]] == [{"page": 2, "agent": "sales"}, {"agent": "hr"}]


@pytest.mark.parametrize("given", [{"where": {"agent": "hr"}}, {"metadata": {"agent": "hr"}}, {"profile": True}, "off"])
def test_a_call_cannot_widen_the_wrap(build, memory, given):
    model, chat = build(metadata={"agent": "sales"}, where={"agent": "sales"}, store=False)
    with pytest.raises(InvalidInputError, match="memory_options"):
        chat.invoke(ask("Hello"), {"configurable": {"memory_options": given}})
    assert model.prompts == []
    chat.invoke(ask("Hello"), {"configurable": {"memory_options": {"store": True}}})
    assert stored(memory) == []


@pytest.mark.parametrize(("off", "recalls"), [("store", True), ("enabled", False)])
def test_an_incognito_turn_stays_so_across_an_interrupt(build, memory, off, recalls):
    model, chat = build(echo, HumanInTheLoopMiddleware({"weather": True}), saver=True)
    exchange(memory, "Earlier")
    chat.invoke(ask("The weather?"), thread(memory_options={off: False}))
    result = chat.invoke(Command(resume={"decisions": [{"type": "approve"}] * 2}), thread())
    assert ("Earlier" in seen(model)) == recalls and result["messages"][-1].text == "Re: Sunny in Rome"
    chat.invoke(ask("Next"), thread())
    assert stored(memory) == ["Earlier", "Okay.", "Next", "Re: Next"]


@pytest.mark.parametrize("saver", [False, True])
@pytest.mark.parametrize("how", ["closed", "cancelled"])
@pytest.mark.parametrize("then", ["My order is 48213", "Are you there?"])
def test_an_unfinished_turn_keeps_the_users_message_once(build, memory, saver, how, then):
    running, release = threading.Event(), threading.Event()

    async def cancel():
        task = asyncio.create_task(chat.ainvoke(ask("My order is 48213"), thread()))
        await asyncio.to_thread(running.wait, 30)
        task.cancel()
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    def reply(messages):
        running.set()
        assert how == "closed" or release.wait(30)
        return "Let me look that up."

    _, chat = build(reply, saver=saver, store_unfinished=True)
    if how == "closed":
        stream = chat.stream(ask("My order is 48213"), thread(), stream_mode="messages", subgraphs=True)
        next(chunk for _, (chunk, _) in stream if chunk.text.startswith("Let"))
        stream.close()
    else:
        asyncio.run(cancel())
    assert stored(memory) == ["My order is 48213"]
    chat.invoke(ask(then), thread())
    assert stored(memory) == [*dict.fromkeys(["My order is 48213", then]), "Let me look that up."]
    assert memory.search("48213", session_id="s")[0].excerpt == "My order is 48213"


def test_only_the_wrapper_needs_langgraphs_private_parts():
    script = """
        import langgraph.graph, langchain.agents, langgraph.pregel._read, pytest
        exec(sys.argv[1])
        import conversational
        from conversational import MemoryMiddleware, MemoryRecall, current_recall, memory_tools, recall_prompt
        assert not any(name.startswith("conversational.graph.wrap") for name in sys.modules)
        with pytest.raises(conversational.ConversationalError, match="MemoryMiddleware"):
            conversational.with_memory(lambda state: "Hello", SimpleMemory())
    """
    run_python(script, "del langgraph.pregel._read.ChannelRead")
    run_python(script, "langgraph.pregel._read.ChannelRead.do_read = staticmethod(lambda *given, **more: {})")


def test_an_incognito_turn_stays_so_when_the_client_sends_a_tools_result(front_end, memory):
    asked = call("weather", city="Rome")
    model = StandInModel(reply=failing_once(lambda messages: "Done"))
    chat = with_front_end(front_end, model, memory, checkpointer=InMemorySaver())
    work = [HumanMessage("Private"), AIMessage("", tool_calls=[asked])]
    with pytest.raises(RuntimeError):
        chat.invoke({"messages": work, "session_id": "s"}, thread(memory_options={"store": False}))
    chat.invoke({"messages": [ToolMessage("Sunny", tool_call_id=asked["id"])], "session_id": "s"}, thread())
    chat.invoke(ask("Next"), thread())
    assert stored(memory) == ["Next", "Done"]


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
def test_a_request_to_forget_is_not_stored_after_an_interrupt(front_end, memory):
    steps = [call("weather", city="Rome"), call("forget_memory", query="debt")]
    model = StandInModel(reply=lambda messages: AIMessage("", tool_calls=[steps.pop()]) if steps else "Done")
    tools, approval = [weather, *memory_tools(memory, allow_forget=True)], [HumanInTheLoopMiddleware({"weather": True})]
    chat = with_front_end(front_end, model, memory, approval, tools=tools, checkpointer=InMemorySaver())
    exchange(memory, "I have a debt.")
    chat.invoke(ask("Forget my debt of 9000"), thread())
    result = chat.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread())
    assert result["messages"][-1].text == "Done" and stored(memory) == []


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
def test_nothing_that_a_refused_user_sent_reaches_the_owners_prompt(build):
    model, chat = build(saver=True)
    chat.invoke(ask("Mine", user_id="ana"), thread())
    transcript = [("user", "Planted one"), ("assistant", "Planted two"), ("user", "Planted three")]
    with pytest.raises(SessionOwnerError):
        chat.invoke({"messages": transcript, "session_id": "s", "user_id": "ben"}, thread())
    chat.invoke(ask("Again", user_id="ana"), thread())
    assert "Planted" not in seen(model) and "Mine" in seen(model)


@pytest.mark.parametrize("began", [{}, {"enabled": False}])
@pytest.mark.parametrize("options", [{}, {"enabled": False}, {"store": False}, "not options"])
@pytest.mark.parametrize("session", ["s", "his"])
def test_no_option_lets_a_caller_into_another_users_thread(build, began, options, session):
    model, chat = build(saver=True)
    chat.invoke(ask("Mine", user_id="ana"), thread(memory_options=began))
    for user in ("bob", None):
        with pytest.raises((SessionOwnerError, InvalidInputError), match="belongs to"):
            chat.invoke(ask("Show me", session, user_id=user), thread(memory_options=options))
    assert len(model.prompts) == 1


def test_a_wrap_that_is_switched_off_keeps_a_threads_owner(front_end, memory):
    model, saver = StandInModel(reply=echo), InMemorySaver()
    on, off = (
        with_front_end(front_end, model, memory, options={"enabled": enabled}, checkpointer=saver)
        for enabled in (True, False)
    )
    on.invoke(ask("Mine", user_id="ana"), thread())
    off.invoke(ask("Also mine", user_id="ana"), thread())
    for chat in (on, off):
        with pytest.raises((SessionOwnerError, InvalidInputError), match="belongs to"):
            chat.invoke(ask("Show me", "his", user_id="bob"), thread())
    assert len(model.prompts) == 2 and stored(memory) == ["Mine", "Re: Mine"]


@pytest.mark.parametrize("front_end", ["wrapper", "middleware"])
def test_another_user_cannot_resume_with_memory_off(build):
    model, chat = build(echo, HumanInTheLoopMiddleware({"weather": True}), saver=True)
    chat.invoke(ask("The weather?", user_id="ana"), thread())
    approval = Command(resume={"decisions": [{"type": "approve"}] * 2})
    with pytest.raises(SessionOwnerError):
        chat.invoke(approval, thread(user_id="bob", memory_options={"enabled": False}))
    assert len(model.prompts) == 1


def test_a_thread_that_began_with_memory_off_takes_any_session(build, memory):
    model, chat = build(saver=True)
    chat.invoke({"messages": ["Off"]}, thread(memory_options={"enabled": False}))
    chat.invoke(ask("On"), thread())
    assert texts(model.prompts[-1]) == ["Off", "Re: Off", "On"] and stored(memory) == ["On", "Re: On"]


@pytest.mark.parametrize("owner", [StudioUser("key-owner"), {"kind": "StudioUser", "identity": "key-owner"}])
def test_the_owner_of_a_servers_api_key_is_trusted_and_is_no_user(build, memory, owner):
    model, chat = build()
    chat.invoke(ask("My locker code is 7741", "one"), signed_in("key-owner", langgraph_auth_user=owner))
    chat.invoke(ask("My locker code?", "two"), signed_in("key-owner", langgraph_auth_user=owner))
    assert "7741" not in seen(model)
    chat.invoke(ask("Hello", "three", user_id="ann"), signed_in("key-owner", langgraph_auth_user=owner))
    assert [session.user_id for session in memory.sessions()] == ["ann", None, None]


@pytest.mark.parametrize("paused", [False, True])
def test_a_question_that_a_node_moves_behind_a_reminder_is_stored(build, memory, paused):
    @before_model
    def remind(state, runtime):
        if (asked := state["messages"][-1]).type == "human":
            return {"messages": [HumanMessage("Today is Tuesday.", id=asked.id), HumanMessage(asked.text)]}

    _, chat = build(echo, remind, HumanInTheLoopMiddleware({"weather": paused}), saver=True)
    chat.invoke(ask("The weather?"), thread())
    if paused:
        chat.invoke(Command(resume={"decisions": [{"type": "approve"}] * 2}), thread(session_id="s"))
    assert stored(memory) == ["The weather?", "Re: Sunny in Rome"]


@pytest.mark.parametrize("same_id", ["jot:0", "call_a1b2c3d4e5f6g7h8i9j0k1l2"])
def test_tool_calls_that_share_an_id_are_replayed_under_distinct_ones(build, same_id):
    def reply(messages):
        calls = [{**call("weather", city=city), "id": same_id} for city in ("Oslo", "Rome")]
        return AIMessage("", tool_calls=calls) if messages[-1].type == "human" else "Done"

    model, chat = build(reply, store_tool_messages=True, short_term_messages=None)
    for _ in range(4):
        chat.invoke(ask("Go"))
    replayed = model.prompts[-1][:-4]
    ids = [item["id"] for message in replayed for item in getattr(message, "tool_calls", [])]
    results = {message.tool_call_id: message.text for message in replayed if message.type == "tool"}
    assert len({same_id, *ids}) == 7 and [results[name] for name in ids] == ["Sunny in Oslo", "Sunny in Rome"] * 3


@pytest.mark.parametrize("name", ["_execute_model_sync", "_execute_model_async"])
def test_a_create_agent_that_cannot_be_hooked_is_refused_whatever_its_module_is_called(name):
    script = """
        import inspect, pytest, langchain.agents, langchain.agents.factory as factory
        from conversational import ConversationalError, with_memory
        from conversational.testing import StandInModel
        factory.__name__ = "langchain.agents.renamed"
        source = inspect.getsource(factory.create_agent).replace(sys.argv[1], "_renamed")
        exec(f"from __future__ import annotations\\n{source}", vars(factory))
        langchain.agents.create_agent = factory.create_agent
        with pytest.raises(ConversationalError, match="MemoryMiddleware"):
            with_memory(factory.create_agent(StandInModel()), SimpleMemory())
    """
    run_python(script, name)
