"""Resends, failures, interrupts and forks, for the wrapper and for the middleware."""

import asyncio

import pytest
from agents import RAG_KEYS, Rag, line
from helpers import ask, assert_valid, call, echo, exchange, react, run_python, seen, texts, thread, weather
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    after_model,
    before_model,
)
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage, convert_to_openai_messages
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from conversational import MemoryMiddleware, MemoryRecall, MemoryStore, SessionOwnerError, SimpleMemory, with_memory
from conversational.testing import StandInModel

APPROVE = Command(resume={"decisions": [{"type": "approve"}] * 2})


@pytest.fixture(params=["wrapper", "middleware"])
def build(request, memory):
    def build(*middleware, options=(), saver=True, **arguments):
        arguments["checkpointer"] = InMemorySaver() if saver is True else saver or None
        if request.param == "middleware":
            return react(middleware=[MemoryMiddleware(memory, **dict(options)), *middleware], **arguments)
        model, agent = react(middleware=middleware, **arguments)
        return model, with_memory(agent, memory, **dict(options))

    return build


def stored(memory):
    return texts(memory.history("s"))


def test_a_resent_transcript_is_stored_and_shown_once(build, memory):
    model, chat = build(saver=False, options={"short_term_messages": 2})
    transcript = [{"role": "system", "content": "Be brief."}]
    for text in ("yes", "yes", "I said yes"):
        transcript.append({"role": "user", "content": text})
        result = chat.invoke({"messages": transcript, "session_id": "s"})
        assert texts(model.prompts[-1]) == [message["content"] for message in transcript]
        transcript.append({"role": "assistant", "content": result["messages"][-1].text})
    assert stored(memory) == [message["content"] for message in transcript[1:]]


def test_a_partial_transcript_is_completed_in_order(build, memory):
    model, chat = build(saver=False)
    exchange(memory, "One", "1")
    exchange(memory, "Two", "2")
    exchange(memory, "Three", "3")
    chat.invoke({"messages": [("user", "Two"), ("assistant", "2"), ("user", "Four")], "session_id": "s"})
    assert texts(model.prompts[-1]) == ["One", "1", "Two", "2", "Three", "3", "Four"]


def test_regenerating_a_reply_keeps_the_question_once(build, memory):
    model, chat = build(saver=False)
    chat.invoke(ask("One"))
    for _ in range(2):
        chat.invoke({"messages": [("user", "One"), ("assistant", "Re: One"), ("user", "Two")], "session_id": "s"})
        assert texts(model.prompts[-1]) == ["One", "Re: One", "Two"]
    assert stored(memory).count("Two") == 1


def test_a_transcript_resent_to_a_checkpointed_thread_is_not_doubled(memory):
    model, agent = react(checkpointer=InMemorySaver())
    chat = with_memory(agent, memory)
    chat.invoke(ask("One"), thread())
    chat.invoke({"messages": [("user", "One"), ("assistant", "Re: One"), ("user", "Two")]}, thread())
    assert [*texts(model.prompts[-1]), "Re: Two"] == stored(memory) == ["One", "Re: One", "Two", "Re: Two"]


def test_a_reused_message_object_is_a_new_message(build, memory):
    (model, chat), message = build(saver=False), HumanMessage("Again")
    for _ in range(2):
        assert chat.invoke({"messages": [message], "session_id": "s"})["messages"][0].id == message.id
    assert [*texts(model.prompts[-1]), "Re: Again"] == stored(memory) == ["Again", "Re: Again"] * 2


def test_tools_that_the_client_runs_leave_one_turn(memory):
    chat = with_memory(StandInModel(reply=echo), memory)
    calls = chat.invoke(ask("The weather?"))["messages"][-1]
    results = [ToolMessage("Sunny", tool_call_id=item["id"]) for item in calls.tool_calls]
    chat.invoke({"messages": [("user", "The weather?"), calls, *results], "session_id": "s"})
    assert stored(memory) == ["The weather?", "Re: Sunny"]


@pytest.mark.parametrize("retry", ["resend", "resend on the thread", "continue the thread"])
def test_a_failed_turn_stores_nothing_and_its_retry_once(build, memory, retry):
    replies = iter(["DRAFT", "Final", "Later"])

    @after_model
    def check(state, runtime):
        if not failures:
            failures.append(state["messages"][-1].text)
            raise RuntimeError("A later node failed")

    failures = []
    model, chat = build(check, reply=lambda _: next(replies), saver=retry != "resend")
    with pytest.raises(RuntimeError, match="later node"):
        chat.invoke(ask("Question"), thread())
    assert stored(memory) == []
    if retry == "continue the thread":
        chat.invoke(None, thread())
        assert stored(memory) == ["Question", "DRAFT"]
        return
    chat.invoke(ask("Question"), thread())
    chat.invoke(ask("Next"), thread())
    assert texts(model.prompts[-1]) == stored(memory)[:3] == ["Question", "Final", "Next"]


@pytest.mark.parametrize("saver", [False, True])
def test_a_run_cancelled_during_a_tool_call_leaves_no_open_call(build, memory, saver):
    started = asyncio.Event()

    @tool("weather")
    async def slow(city: str) -> str:
        """Get the weather."""
        if city == "Rome":
            await asyncio.sleep(0.05)
            started.set()
            await asyncio.sleep(60)
        return "Sunny"

    async def main():
        running = asyncio.create_task(chat.ainvoke(ask("The weather?"), thread()))
        await started.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await chat.ainvoke(ask("hello"), thread())

    model, chat = build(tools=[slow], saver=saver, options={"store_tool_messages": True})
    asyncio.run(main())
    assert_valid(model.prompts[-1])
    assert stored(memory) == ["hello", "Re: hello"]


def test_an_interrupted_turn_is_stored_after_its_resume(build, memory):
    model, chat = build(HumanInTheLoopMiddleware({"weather": True}))
    exchange(memory, "Earlier", user_id="u")
    paused = chat.invoke(ask("The weather?", user_id="u"), thread())
    assert paused["__interrupt__"] and paused["messages"][-1].tool_calls and not paused["memory_report"]["stored"]
    assert memory.count("s") == 2
    with pytest.raises(SessionOwnerError):
        chat.invoke(APPROVE, thread(user_id="intruder"))
    assert chat.invoke(APPROVE, thread())["memory_report"]["stored"]
    chat.invoke(None, thread())
    assert stored(memory)[2:] == ["The weather?", "Re: Sunny in Rome"]
    assert seen(model).count("Earlier") == 1


def test_a_turn_resumes_in_a_new_process(db, tmp_path):
    script = """
        from helpers import ask, react, thread
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.types import Command
        from conversational import with_memory
        with SqliteSaver.from_conn_string(sys.argv[2]) as saver:
            agent = react(middleware=[HumanInTheLoopMiddleware({"weather": True})])[1]
            chat = with_memory(agent, SimpleMemory(sys.argv[1]), checkpointer=saver)
            resume = Command(resume={"decisions": [{"type": "approve"}] * 2})
            chat.invoke(resume if chat.get_state(thread()).next else ask("The weather?"), thread())
            print(chat.memory.count("s"), end="")
    """
    assert [run_python(script, db, tmp_path / "threads.db") for _ in range(2)] == ["0", "2"]


def test_an_async_checkpointer_works(tmp_path):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async def main():
        async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver:
            chat = with_memory(react()[1], SimpleMemory(), checkpointer=saver)
            await chat.ainvoke(ask("One"), thread())
            await chat.ainvoke({"messages": "Two"}, thread())
            return texts((await chat.aget_state(thread())).values["messages"]), stored(chat.memory)

    assert asyncio.run(main()) == (["One", "Re: One", "Two", "Re: Two"],) * 2


def test_an_undone_turn_is_not_recalled(build, memory):
    model, chat = build(saver=False)
    chat.invoke(ask("My budget is 500"))
    assert memory.undo("s") == 2
    chat.invoke(ask("My budget is 900"))
    chat.invoke(ask("What is my budget?"))
    assert "900" in seen(model) and "500" not in seen(model)


@pytest.mark.parametrize("how", ["new input", "edited message", "replay"])
def test_a_fork_leaves_the_abandoned_branch_out_of_recall(build, memory, how):
    answers = iter(["Hi", "ABANDONED answer", "ABANDONED follow-up"])
    model, chat = build(reply=lambda messages: next(answers, "Fine"))
    chat.invoke(ask("Hello", user_id="u"), thread())
    before = chat.get_state(thread()).config
    chat.invoke(ask("My budget is 500", user_id="u"), thread())
    asked = next(state for state in chat.get_state_history(thread()) if state.next == ("model",))
    chat.invoke(ask("Go on", user_id="u"), thread())
    first_branch = chat.get_state(thread()).config

    if how == "new input":
        chat.invoke(ask("My budget is 900", user_id="u"), before)
    elif how == "edited message":
        edit = HumanMessage("My budget is 900", id=asked.values["messages"][-1].id)
        chat.invoke(None, chat.update_state(asked.config, {"messages": [edit]}))
    else:
        chat.invoke(None, asked.config)
    chat.invoke(ask("What is my budget?", user_id="u"), thread())
    chat.invoke(ask("What is my budget again?", "elsewhere", user_id="u"), thread("other"))
    kept = "My budget is 500" if how == "replay" else "My budget is 900"
    for prompt in ("\n".join(texts(prompt)) for prompt in model.prompts[-3:]):
        assert prompt.count(kept) == prompt.count("My budget is") == 1 and "ABANDONED" not in prompt
    assert memory.count("s") == 10

    chat.invoke(ask("Back to my budget", user_id="u"), first_branch)
    assert "900" not in seen(model) and seen(model).count("ABANDONED") == 2


def test_a_new_checkpointer_is_no_fork(build, memory):
    for text in ("Before the restart", "After it"):
        model, chat = build()
        chat.invoke(ask(text), thread())
    assert "Before the restart" in seen(model)


def test_a_thread_keeps_its_session_and_a_refusal_leaves_no_trace(build, memory):
    model, chat = build()
    chat.invoke(ask("One"), thread())
    with pytest.raises(ValueError, match="another session"):
        chat.invoke(ask("Misdirected", "other"), thread())
    chat.invoke({"messages": ["Two"]}, thread())
    assert [*texts(model.prompts[-1]), "Re: Two"] == stored(memory) == ["One", "Re: One", "Two", "Re: Two"]
    assert memory.count("other") == 0


def test_a_thread_does_not_vouch_for_a_missing_user(build):
    _, chat = build()
    chat.invoke(ask("One", user_id="u"), thread())
    with pytest.raises(SessionOwnerError):
        chat.invoke(ask("Two"), thread())


def test_what_was_redacted_does_not_come_back(build, memory):
    model, chat = build(PIIMiddleware("email"), saver=False)
    chat.invoke(ask("Write to ann@example.com"))
    chat.invoke(ask("Which address?"))
    assert "[REDACTED_EMAIL]" in seen(model)
    assert "example.com" not in str(model.prompts) + str(memory.history("s"))


@pytest.mark.parametrize("placement", ["exchange", "user"])
def test_the_wrapper_shows_recalled_text_to_redaction(memory, placement):
    model, agent = react(middleware=[PIIMiddleware("email")])
    exchange(memory, "Imported: ann@example.com")
    memory.pin("contact", "bob@example.com", session_id="s")
    result = with_memory(agent, memory, placement=placement).invoke(ask("The weather?"))
    assert seen(model).count("[REDACTED_EMAIL]") == 2 and "example.com" not in str(model.prompts)
    assert result["messages"][0].text == stored(memory)[2] == "The weather?"


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_turn_survives_being_summarised(build, memory, interrupted):
    def reply(messages):
        calls.append(messages)
        return AIMessage("", tool_calls=[call("weather", city="Oslo")]) if len(calls) < 4 else "The answer"

    @before_model
    def pause(state, runtime):
        if interrupted and len(calls) == 3:
            interrupt("Go on?")

    calls = []
    summariser = SummarizationMiddleware(
        StandInModel(reply=lambda _: "Summary"), trigger=("messages", 4), keep=("messages", 2)
    )
    exchange(memory, "Earlier")
    _, chat = build(summariser, pause, reply=reply)
    result = chat.invoke(ask("The question"), thread())
    result = chat.invoke(Command(resume=True), thread()) if interrupted else result
    assert "The question" not in texts(result["messages"])
    assert stored(memory)[2:] == ["The question", "The answer"]


def test_a_message_that_a_guard_removes_is_not_stored(build, memory):
    @before_model(can_jump_to=["end"])
    def guard(state, runtime):
        return {"messages": [RemoveMessage(state["messages"][-1].id), AIMessage("Refused")], "jump_to": "end"}

    build(guard)[1].invoke(ask("Forbidden"), thread())
    assert stored(memory) == ["Refused"]


def test_a_tool_that_returns_directly_gives_the_answer(build, memory):
    build(tools=[weather.model_copy(update={"return_direct": True})])[1].invoke(ask("The weather?"), thread())
    assert [(message.type, message.text) for message in memory.history("s")][1:] == [("ai", "Sunny in Rome")]


def test_a_rewritten_question_is_stored_as_asked_across_an_interrupt(memory):
    def rewrite(state):
        return {"question": "keywords"}

    def answer(state):
        return {"answer": interrupt("Answer?")}

    chat = with_memory(line(Rag, InMemorySaver(), rewrite, answer), memory, **RAG_KEYS)
    chat.invoke({"question": "As asked", "session_id": "s"}, thread())
    chat.invoke(Command(resume="Given"), thread())
    assert stored(memory) == ["As asked", "Given"]


def test_an_abandoned_stream_stops_the_agent_and_stores_nothing(build, memory):
    model, chat = build(saver=False)
    stream = chat.stream(ask("The weather?"), stream_mode="updates")
    next(chunk for chunk in stream if "model" in chunk)
    stream.close()
    assert (len(model.prompts), stored(memory)) == (1, [])


def test_recalled_text_stays_out_of_checkpoints(build, memory):
    saver = InMemorySaver()
    memory.pin("fact", "PINNED", session_id="s")
    model, chat = build(PIIMiddleware("email"), HumanInTheLoopMiddleware({"weather": True}), saver=saver)
    for _ in range(3):
        chat.invoke(ask("The weather, for a@example.com?"), thread())
        chat.invoke(APPROVE, thread())
    assert seen(model).count("PINNED") == 1
    assert "PINNED" not in repr((saver.storage, saver.writes, saver.blobs))


def test_a_session_is_owned_before_its_first_turn_has_finished(build):
    model, chat = build(HumanInTheLoopMiddleware({"weather": True}))
    chat.invoke(ask("The weather?", user_id="u"), thread())
    for config in (thread(), thread("another")):
        with pytest.raises(SessionOwnerError):
            chat.invoke(ask("Hello", user_id="intruder"), config)
    assert len(model.prompts) == 1


def test_a_command_that_begins_a_turn_needs_the_user(memory):
    chat = with_memory(react(checkpointer=InMemorySaver())[1], memory)
    chat.invoke(ask("One", user_id="u"), thread())
    command = Command(update={"messages": [HumanMessage("Two")]}, goto="model")
    with pytest.raises(SessionOwnerError):
        chat.invoke(command, thread())
    chat.invoke(command, thread(user_id="u"))
    assert stored(memory) == ["One", "Re: One", "Two", "Re: Two"]


def test_a_breakpoint_after_the_last_step_loses_no_turn(memory):
    chat = with_memory(react(checkpointer=InMemorySaver(), interrupt_after=["model"])[1], memory)
    chat.invoke(ask("The weather?"), thread())
    assert stored(memory) == []
    for _ in range(2):
        chat.invoke(None, thread())
    assert stored(memory) == ["The weather?", "Re: Sunny in Rome"]


def test_an_interrupts_value_holds_no_recalled_message(memory):
    @before_model
    def review(state, runtime):
        interrupt({"review": state["messages"]})

    exchange(memory, "Earlier")
    chat = with_memory(react(middleware=[review], checkpointer=InMemorySaver())[1], memory)
    assert texts(chat.invoke(ask("Now"), thread())["__interrupt__"][0].value["review"]) == ["Now"]


def test_a_reply_under_an_old_id_is_still_stored(build, memory):
    _, chat = build(reply=lambda _: AIMessage("Cached", id="same"), saver=False)
    for text in ("One", "Two"):
        chat.invoke(ask(text))
    assert stored(memory) == ["One", "Cached", "Two", "Cached"] and memory.undo("s") == 2


def test_an_example_that_shares_a_short_reply_hides_no_turn(build, memory):
    model, chat = build(saver=False)
    exchange(memory, "My name is Alice", "Okay.")
    chat.invoke({"messages": [("user", "Be brief"), ("assistant", "Okay."), ("user", "My name?")], "session_id": "s"})
    assert "Alice" in seen(model)


def test_trimming_the_thread_keeps_the_question(build, memory):
    @after_model
    def trim(state, runtime):
        if not state["messages"][-1].tool_calls:
            return {"messages": [RemoveMessage(message.id) for message in state["messages"][:-2]]}

    build(trim)[1].invoke(ask("The weather?"), thread())
    assert stored(memory) == ["The weather?", "Re: Sunny in Rome"]


@pytest.mark.parametrize("replies", [("1", "2", "3"), ("Okay.",) * 3, tuple(f"Reply {n} " * 9 for n in range(3))])
@pytest.mark.parametrize("sent", [1, 3, 5])
def test_a_transcript_that_opens_with_a_reply_gets_its_question_back(build, memory, replies, sent):
    model, chat = build(saver=False)
    for question, reply in zip(("One", "Two", "Three"), replies, strict=True):
        exchange(memory, question, reply)
    transcript = [(message.type, message.text) for message in memory.history("s")]
    chat.invoke({"messages": [*transcript[-sent:], ("user", "Four")], "session_id": "s"})
    assert texts(model.prompts[-1]) == [text for _, text in transcript] + ["Four"]


def test_a_resent_turn_is_known_although_it_was_redacted(memory):
    model, agent = react(lambda messages: "Okay.", middleware=[PIIMiddleware("email")])
    chat = with_memory(agent, memory)
    chat.invoke(ask("I am a@example.com"))
    chat.invoke({"messages": ["I am a@example.com", ("assistant", "Okay."), "Hello"], "session_id": "s"})
    assert len(model.prompts[-1]) == 3


@pytest.mark.parametrize("edit", ["Be brief: {}".format, str.lower, lambda text: " ".join(text.split())])
def test_a_node_that_edits_the_question_does_not_keep_the_memory_in_it(memory, edit):
    class State(MessagesState):
        topic: str

    def rewrite(state):
        asked = state["messages"][-1]
        return {"messages": [HumanMessage(edit(asked.text), id=asked.id)], "topic": asked.text}

    def answer(state):
        return {"messages": [model.invoke(state["messages"])]}

    model = StandInModel(reply=lambda messages: "Okay.")
    memory.pin("allergy", "peanuts", session_id="s")
    chat = with_memory(line(State, InMemorySaver(), rewrite, answer), memory, placement="user")
    result = chat.invoke(ask("My  Question"), thread())
    assert seen(model).count("peanuts") == 1 and result["topic"] == "My  Question"
    assert stored(memory) == texts(result["messages"]) == [edit("My  Question"), "Okay."]
    assert "peanuts" not in str(list(chat.get_state_history(thread())))


def test_a_pasted_memory_block_is_the_users_own_text(memory):
    model, agent = react(lambda messages: "Okay.")
    memory.pin("allergy", "peanuts", session_id="s")
    chat = with_memory(agent, memory, placement="user")
    chat.invoke(ask("One"))
    pasted = "What is this? " + model.prompts[-1][-1].text.replace("peanuts", "shrimp")
    assert chat.invoke(ask(pasted))["messages"][0].text == stored(memory)[2] == pasted


@pytest.mark.parametrize("placement", ["exchange", "user"])
def test_a_transcript_returned_as_dicts_is_not_doubled(memory, placement):
    def function(state):
        return {"messages": [*convert_to_openai_messages(state["messages"]), ("assistant", "Okay.")]}

    def node(state):
        return {"messages": [*(message.model_dump() for message in state["messages"]), ("assistant", "Okay.")]}

    memory.pin("allergy", "peanuts", session_id="s")
    for agent in (function, line(MessagesState, None, node)):
        result = with_memory(agent, memory, placement=placement).invoke(ask("Hello"))
        assert texts(result["messages"]) == ["Hello", "Okay."]
    assert stored(memory) == ["Hello", "Okay."] * 2


def test_forks_are_tracked_through_an_add_that_rewrites_its_messages():
    class Shouting(SimpleMemory):
        def add(self, messages, **ids):
            return super().add([(message.type, message.text.upper()) for message in messages], **ids)

    model, agent = react(checkpointer=InMemorySaver())
    chat = with_memory(agent, Shouting())
    chat.invoke(ask("Hello"), thread())
    before = chat.get_state(thread()).config
    chat.invoke(ask("My budget is 500"), thread())
    chat.invoke(ask("My budget is 900"), before)
    assert "500" not in seen(model)


def test_the_nodes_keep_a_block_that_the_user_quotes(memory):
    model, agent = react(lambda messages: "Okay.")
    memory.pin("allergy", "peanuts", session_id="other")
    with_memory(agent, memory).invoke(ask("One", "other"))
    quoted = f"What is this? {model.prompts[-1][0].text} Tell me."
    steps = [("recall", MemoryRecall(memory)), ("agent", agent), ("store", MemoryStore(memory))]
    graph = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "recall").compile()
    graph.invoke({"messages": [quoted]}, thread("s"))
    assert stored(memory) == [quoted, "Okay."]


def test_a_block_from_two_wrappers_out_is_not_stored(memory):
    inner = with_memory(react(lambda messages: "Okay.")[1], SimpleMemory())
    middle = with_memory(lambda state: inner.invoke({"messages": state["messages"]}), SimpleMemory())
    memory.pin("allergy", "peanuts", session_id="s")
    outer = with_memory(lambda state: middle.invoke({"messages": state["messages"]}), memory, placement="user")
    outer.invoke(ask("Hello"))
    assert stored(inner.memory) == stored(middle.memory) == stored(memory) == ["Hello", "Okay."]
