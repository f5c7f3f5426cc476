"""`chat.forget` deletes the threads that hold what it erased, and no others."""

import asyncio
import copy
import json
import runpy
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from agents import line
from checkpointers import KINDS, open_async_saver, open_saver, threads_of
from helpers import ROOT, ask, call, exchange, react, run_python, seen, texts, thread
from langchain_core.messages import AIMessage
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from conversational import (
    InvalidInputError,
    Memory,
    Recall,
    SimpleMemory,
    Turn,
    VectorMemory,
    memory_tools,
    with_memory,
)
from conversational.testing import StandInModel


@pytest.fixture(params=KINDS)
def saver(request):
    with open_saver(request.param, request) as saver:
        yield saver


def fill(chat):
    """Threads t1 and t2 are of one session, and thread "a" is another user's."""
    reports = {}
    for session, name, user in (("a", "t1", "u"), ("a", "t2", "u"), ("b", "t3", "u"), ("c", "a", "v")):
        options = {"metadata": {"thread": name}}
        reports[name] = chat.invoke(ask(f"In {name}", session, user_id=user), thread(name, memory_options=options))
    chat.invoke(ask("Unstored", "d", user_id="u"), thread("t4", memory_options={"store": False}))
    chat.invoke({"messages": ["Off"], "user_id": "u"}, thread("t5", memory_options={"enabled": False}))
    return reports


@pytest.mark.parametrize("asynchronous", [False, True])
def test_sessions_and_users(saver, asynchronous, db):
    def forget(**ids):
        return asyncio.run(chat.aforget(**ids)) if asynchronous else chat.forget(**ids)

    chat = with_memory(react()[1], SimpleMemory(db), checkpointer=saver)
    fill(chat)
    assert forget(session_id="c", user_id="u") == 0 and forget(session_id="b") == 2
    assert threads_of(saver) == {"t1", "t2", "t4", "t5", "a"}
    assert forget(user_id="u") == 4 and threads_of(saver) == {"a"}
    for filters in ({"user_id": None}, {}, {"before": "2999-01-01"}):
        with pytest.raises(InvalidInputError):
            forget(**filters)
    assert threads_of(saver) == {"a"}


@pytest.mark.parametrize(
    ("filters", "count", "gone"),
    [
        (lambda turns: {"turn_id": turns["t1"]["memory_report"]["turn_id"]}, 2, {"t1"}),
        (lambda turns: {"user_id": "u", "message_id": turns["t2"]["messages"][0].id}, 1, {"t2"}),
        (lambda turns: {"user_id": "u", "where": {"thread": ["t2", "t3"]}}, 4, {"t2", "t3"}),
        (lambda turns: {"session_id": "a", "before": "2999-01-01"}, 4, {"t1", "t2"}),
        (lambda turns: {"before": "2999-01-01", "all_sessions": True}, 8, {"t1", "t2", "t3", "a"}),
        (lambda turns: {"user_id": "u", "before": "2001-01-01"}, 0, set()),
        (lambda turns: {"user_id": "u", "note_id": "none"}, 0, set()),
    ],
)
def test_every_filter(filters, count, gone):
    chat = with_memory(react()[1], SimpleMemory(), checkpointer=(saver := InMemorySaver()))
    turns = fill(chat)
    assert chat.forget(**filters(turns)) == count
    assert threads_of(saver) == {"t1", "t2", "t3", "t4", "t5", "a"} - gone


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_async_checkpointer(kind, request):
    async def main():
        async with open_async_saver(kind, request) as saver:
            chat = with_memory(react()[1], SimpleMemory(), checkpointer=saver)
            await with_memory(react()[1], SimpleMemory(), checkpointer=saver).ainvoke(ask("0", user_id="u"), thread(7))
            for user in "uv":
                await chat.ainvoke(ask("Hello", user, user_id=user), thread(user))
            return await chat.aforget(user_id="u"), {
                item.config["configurable"]["thread_id"] async for item in saver.alist(None)
            }

    assert asyncio.run(main()) == (2, {"v"})


def test_a_thread_that_memory_forget_has_left_is_still_found(db):
    chat = with_memory(react()[1], SimpleMemory(db), checkpointer=(saver := InMemorySaver()))
    fill(chat)
    chat.memory.forget(user_id="u")
    assert chat.forget(user_id="u") == 0 and threads_of(saver) == {"a"}


def test_history_that_the_bare_agent_began_and_that_was_added(db):
    _, agent = react(checkpointer=(saver := InMemorySaver()))
    chat = with_memory(agent, SimpleMemory(db))
    for name in ("s", "t"):
        chat.memory.add(agent.invoke({"messages": [name]}, thread(name))["messages"], session_id="s", at="2020-01-01")
    chat.invoke(ask("Wrapped"), thread("t"))
    chat.invoke(ask("Another"), thread("kept"))
    assert chat.forget(session_id="s", before="2021-01-01") == 4 and threads_of(saver) == {"kept"}


def test_a_thread_that_a_search_quoted_into_goes_too():
    def reply(messages):
        return (
            AIMessage("", tool_calls=[call("search_memory", query="door")]) if messages[-1].text == "Look" else "Okay."
        )

    memory = VectorMemory(embedder=None)
    chat = with_memory(react(reply, memory_tools(memory))[1], memory, checkpointer=(saver := InMemorySaver()))
    exchange(memory, "The door code is ZQ41", session_id="old", user_id="u")
    unrelated = exchange(memory, "Bees", "Honey", session_id="old", user_id="u")
    for name, text in (("searched", "Look"), ("kept", "Hello")):
        chat.invoke(ask(text, name, user_id="u"), thread(name))
    assert chat.forget(turn_id=unrelated.id) and threads_of(saver) == {"searched", "kept"}
    assert chat.forget(session_id="old") and threads_of(saver) == {"kept"}


def test_a_thread_id_that_another_user_has_taken_since_is_left_alone(db):
    chat = with_memory(react()[1], SimpleMemory(db), checkpointer=(saver := InMemorySaver()))
    for user in "uv":
        saver.delete_thread("t")
        chat.invoke(ask("Hello", user, user_id=user), thread())
    assert chat.forget(user_id="u") == 2 and threads_of(saver) == {"t"}


def test_an_in_memory_checkpointer_is_left_as_its_own_delete_thread_leaves_it():
    def keys_of(saver):
        return {name: set(table) for name, table in vars(saver).items() if isinstance(table, dict)}

    chat = with_memory(react()[1], SimpleMemory(), checkpointer=(saver := InMemorySaver()))
    for user in "uvuv":
        chat.invoke(ask("Hello", user, user_id=user), thread(user))
    twin = copy.copy(saver)
    vars(twin).update({name: copy.copy(vars(saver)[name]) for name in keys_of(saver)})
    twin.delete_thread("u")
    assert keys_of(saver) != keys_of(twin) and chat.forget(user_id="u") == 4
    assert threads_of(saver) == {"v"}
    saver.storage.pop("u", None)  # Reading a thread leaves an empty entry.
    assert keys_of(saver) == keys_of(twin)


def test_two_agents_with_a_checkpointer_each(db):
    memory, savers = SimpleMemory(db), [InMemorySaver(), InMemorySaver()]
    chats = [with_memory(react()[1], memory, checkpointer=saver) for saver in savers]
    for chat in chats:
        chat.invoke(ask("Hello", user_id="u"), thread())
    assert [chat.forget(user_id="u") for chat in chats] == [4, 0]
    assert list(map(threads_of, savers)) == [set(), set()]


@pytest.mark.parametrize("filters", [{"user_id": "u"}, {"before": "2999-01-01", "all_sessions": True}])
def test_calling_again_mends_a_failure_of_the_checkpointer(filters, db):
    class Failing(InMemorySaver):
        def delete_thread(self, thread_id):
            if failures:
                raise failures.pop()
            super().delete_thread(thread_id)

    failures = [ConnectionError()]
    chat = with_memory(react()[1], SimpleMemory(db), checkpointer=(saver := Failing()))
    chat.invoke(ask("Hello", user_id="u"), thread())
    with pytest.raises(ConnectionError):
        chat.forget(**filters)
    chat.forget(**filters)
    assert threads_of(saver) == set() and chat.memory.count("s") == 0


@pytest.mark.parametrize("ending", ["finishes", "fails", "is closed", "is async"])
@pytest.mark.parametrize("user", ["u", None])
@pytest.mark.parametrize("earlier", [0, 1])
def test_it_wins_against_a_running_turn(ending, user, earlier):
    def reply(messages):
        if messages[-1].text.startswith("Running"):
            chat.forget(**{"user_id": user} if user else {"session_id": "s"})
            if ending == "fails":
                raise RuntimeError
        return "Okay."

    model, agent = react(reply, checkpointer=(saver := InMemorySaver()))
    chat = with_memory(agent, SimpleMemory(), store_unfinished=True)
    for _ in range(earlier):
        chat.invoke(ask("My code is ZQ41", user_id=user), thread())
    running = ask("Running, with ZQ41", user_id=user), thread()
    if ending == "fails":
        with pytest.raises(RuntimeError):
            chat.invoke(*running)
    elif ending == "is closed":
        next(stream := chat.stream(*running, stream_mode="updates"))
        stream.close()
    else:
        asyncio.run(chat.ainvoke(*running)) if ending == "is async" else chat.invoke(*running)
    assert threads_of(saver) == set() and chat.memory.sessions() == []
    chat.invoke(ask("Again", user_id=user), thread())
    assert texts(model.prompts[-1]) == ["Again"]


def forget_during_a_call_to_the_model(chat):
    chat.forget(user_id="u")
    threading.Event().wait(0.01)  # A model takes longer to answer than a burst of writes lasts.


@pytest.mark.parametrize("user", ["u", "v"])
@pytest.mark.parametrize(
    ("saver", "asynchronous"), [*((kind, False) for kind in KINDS), (KINDS[0], True)], indirect=["saver"]
)
def test_a_late_turn_leaves_alone_a_conversation_that_has_taken_its_threads_id(saver, user, asynchronous):
    def reply(messages):
        if messages[-1].text.startswith("Running"):
            forget_during_a_call_to_the_model(chat)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(chat.invoke, ask("A new start", "new", user_id=user), thread()).result()
        return "Okay."

    chat = with_memory(react(reply)[1], SimpleMemory(), checkpointer=saver)
    chat.invoke(ask("Hello", user_id="u"), thread())
    running = ask("Running, with ZQ41", user_id="u"), thread()
    if asynchronous:  # With "exit", no write is still under way when the model is called.
        result = asyncio.run(chat.ainvoke(*running, durability="exit"))
    else:
        result = chat.invoke(*running, durability="exit")
    assert texts(result["messages"][-2:]) == ["Running, with ZQ41", "Okay."]
    assert texts(chat.get_state(thread()).values["messages"]) == ["A new start", "Okay."]
    assert "ZQ41" not in repr(list(saver.list(None)))


def test_a_write_that_slips_in_after_the_deletion_goes_even_with_such_a_conversation():
    class Slow(InMemorySaver):
        def put(self, config, checkpoint, metadata, new_versions):
            if "ZQ41" in repr(checkpoint):
                chat.forget(user_id="u")
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(chat.invoke, ask("A new start", "new", user_id="v"), thread()).result()
            return super().put(config, checkpoint, metadata, new_versions)

    chat = with_memory(react(lambda _: "Okay.")[1], SimpleMemory(), checkpointer=(saver := Slow()))
    chat.invoke(ask("My code is ZQ41", user_id="u"), thread(), durability="exit")
    assert "ZQ41" not in repr(vars(saver)) and texts(chat.memory.history("new")) == ["A new start", "Okay."]


def test_a_late_turn_saves_nothing_even_before_it_ends(saver):
    def reply(messages):
        if messages[-1].type == "tool":
            saved.extend(saver.list(None))
            return "Okay."
        forget_during_a_call_to_the_model(chat)
        return AIMessage("", tool_calls=[call("weather", city="ZQ41")])

    saved, chat = [], with_memory(react(reply)[1], SimpleMemory(), checkpointer=saver)
    result = chat.invoke(ask("The weather at ZQ41?", user_id="u"), thread(), durability="sync")
    assert result["messages"][-1].text == "Okay." and saved == []


@pytest.mark.parametrize("goes_down", ["before the turn", "during it"])
def test_a_memory_that_is_down_does_not_hold_up_each_write(goes_down, tmp_path):
    class Failing(runpy.run_path(ROOT / "examples/own_backend.py")["JsonFileBackend"]):
        def pins(self, **ids):
            if is_down.is_set() and (ids.get("user_id") or "").startswith("conversational-ledger/deleted"):
                looks.append(True)
                threading.Event().wait(0.55)
            if is_down.is_set():
                raise TimeoutError
            return super().pins(**ids)

    def reply(messages):
        is_down.set()
        return "Okay." if len(messages) > 20 else AIMessage("", tool_calls=[call("weather", city="Oslo")])

    looks, is_down = [], threading.Event()
    memory = SimpleMemory(Failing(tmp_path / "memory.json"))
    chat = with_memory(react(reply)[1], memory, checkpointer=InMemorySaver())
    if goes_down == "before the turn":
        is_down.set()
    chat.invoke(ask("The weather?", user_id="u"), thread(), durability="sync")
    assert len(chat.get_state(thread()).values["messages"]) == 22
    assert not looks if goes_down == "before the turn" else 1 < len(looks) < 10


def test_a_late_turn_that_pauses_is_not_taken_for_finished():
    def reply(messages):
        if messages[-1].text == "Hello":
            return "Okay."
        chat.forget(turn_id=first["memory_report"]["turn_id"])
        threading.Event().wait(0.01)
        return AIMessage("", tool_calls=[call("weather", city="Oslo")])

    chat = with_memory(react(reply, interrupt_before=["tools"])[1], SimpleMemory(), checkpointer=InMemorySaver())
    first = chat.invoke(ask("Hello", user_id="u"), thread())
    chat.invoke(ask("The weather?", user_id="u"), thread())
    assert chat.memory.history("s") == [] and threads_of(chat.checkpointer) == set()


def test_it_wins_against_a_turn_in_a_process_that_then_dies(db, tmp_path):
    script = """
        import os
        from helpers import ask, react, thread
        from langchain.agents.middleware import after_model
        from langgraph.checkpoint.sqlite import SqliteSaver
        from conversational import with_memory

        @after_model
        def die(state, runtime):
            if state["messages"][-2].text == "Running":
                os._exit(0)

        def reply(messages):
            if messages[-1].text == "Running":
                with_memory(agent, SimpleMemory(sys.argv[1]), checkpointer=saver).forget(user_id="u")
            return "Okay."

        with SqliteSaver.from_conn_string(sys.argv[2]) as saver:
            model, agent = react(reply, middleware=[die])
            chat = with_memory(agent, SimpleMemory(sys.argv[1]), checkpointer=saver)
            for text in sys.argv[3:]:
                chat.invoke(ask(text, user_id="u"), thread(), durability="sync")
            print(len(model.prompts[-1]), "ZQ41" in repr(list(saver.list(None))))
    """
    run_python(script, db, tmp_path / "threads.db", "My code is ZQ41", "Running")
    assert run_python(script, db, tmp_path / "threads.db", "Again") == "1 False\n"


def test_it_reads_no_other_users_checkpoint(db):
    class Watched(InMemorySaver):
        def list(self, config, **filters):
            read.append(config and config["configurable"]["thread_id"])
            return super().list(config, **filters)

        def get_tuple(self, config):
            read.append(config["configurable"]["thread_id"])
            return super().get_tuple(config)

    read = []
    chat = with_memory(react()[1], SimpleMemory(db), checkpointer=Watched())
    for user in "uvw":
        chat.invoke(ask("Hello", user, user_id=user), thread(f"of {user}"))
    read.clear()
    assert chat.forget(user_id="u") == 2 and set(read) <= {"of u", "u"}


def test_it_works_under_traffic():
    chat = with_memory(react()[1], SimpleMemory(), checkpointer=(saver := InMemorySaver()))
    done = threading.Event()

    def traffic():
        number = 0
        while not done.is_set():
            chat.invoke(ask("Hello", number, user_id="v"), thread(f"v{number}"))
            number += 1

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(traffic)
        try:
            for _ in range(30):
                chat.invoke(ask("Hello", user_id="u"), thread())
                assert chat.forget(user_id="u") == 2
        finally:
            done.set()
        running.result()
    assert "t" not in threads_of(saver)


def transcript_agent(model, saver):
    def answer(state):
        return {"messages": [model.invoke(state["messages"])]}

    return line(TypedDict("State", {"messages": Annotated[list, TranscriptChannel]}), saver, answer)


def with_transcripts(kind):
    """A chat whose messages are in a `TranscriptChannel`. Another user's turn runs in the middle of each scan."""

    class Table(defaultdict):
        def __iter__(self):
            for place, key in enumerate(super().__iter__()):
                yield key
                if place == 0 and has_traffic.is_set():
                    has_traffic.clear()
                    with ThreadPoolExecutor(1) as pool:
                        pool.submit(agent.invoke, {"messages": ["Hello"]}, thread(uuid4().hex)).result()
                    has_traffic.set()

    has_traffic, saver = threading.Event(), kind()
    vars(saver).update({name: Table(dict) for name in ("writes", "blobs", "transcripts", "transcript_entries")})
    chat = with_memory(agent := transcript_agent(StandInModel(), saver), SimpleMemory())
    for user, text in (("v", "Hello"), ("u", "My code is ZQ41")):
        chat.invoke(ask(text, user, user_id=user), thread(user))
    assert "ZQ41" in repr(vars(saver))
    has_traffic.set()
    return chat, saver, has_traffic


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", [InMemorySaver, type("Subclass", (InMemorySaver,), {})])
def test_other_turns_may_write_while_an_in_memory_checkpointer_is_scanned(kind, asynchronous):
    chat, saver, _ = with_transcripts(kind)
    assert (asyncio.run(chat.aforget(user_id="u")) if asynchronous else chat.forget(user_id="u")) == 2
    assert "ZQ41" not in repr(vars(saver))
    assert chat.get_state(thread("v")).values["messages"][0].text == "Hello"


def test_a_subclasss_own_deletion_that_fails_halfway_leaves_no_text():
    class Own(InMemorySaver):
        def delete_thread(self, thread_id):
            super().delete_thread(thread_id)

    chat, saver, has_traffic = with_transcripts(Own)
    with pytest.raises(RuntimeError):
        chat.forget(user_id="u")
    assert "ZQ41" not in repr(vars(saver))
    has_traffic.clear()
    assert chat.forget(user_id="u") == 0


@pytest.mark.parametrize("is_taken", [False, True])
def test_calling_again_finishes_a_deletion_that_failed_after_the_checkpoints_had_gone(is_taken):
    class Failing(SqliteSaver):
        def delete_thread(self, thread_id):
            deletions.append(thread_id)
            if len(deletions) > 1:
                return super().delete_thread(thread_id)
            self.conn.execute("DELETE FROM checkpoints WHERE thread_id = ?", (thread_id,))
            raise OSError

    def reply(messages):
        if messages[-1].text == "A new start":  # Its thread has no checkpoint yet.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(chat.forget, user_id="u").result()
        return "Okay."

    deletions = []
    with Failing.from_conn_string(":memory:") as saver:
        chat = with_memory(react(reply)[1], SimpleMemory(), checkpointer=saver)
        chat.invoke(ask("My code is ZQ41", user_id="u"), thread())
        with pytest.raises(OSError):
            chat.forget(user_id="u")
        assert b"ZQ41" in b"".join(row[0] for row in saver.conn.execute("SELECT value FROM writes"))
        if is_taken:
            chat.invoke(ask("A new start", "new", user_id="v"), thread(), durability="exit")
            assert deletions == ["t"]
        else:
            assert chat.forget(user_id="u") == 0 and not saver.conn.execute("SELECT * FROM writes").fetchall()


def test_a_subclass_is_not_copied():
    class Closing(InMemorySaver):
        def __del__(self):
            self.closed.append(True)

    (saver := Closing()).closed = []
    chat = with_memory(react()[1], SimpleMemory(), checkpointer=saver)
    chat.invoke(ask("Hello", user_id="u"), thread())
    assert chat.forget(user_id="u") == 2 and threads_of(saver) == set() and saver.closed == []


def test_a_thread_that_was_deleted_by_hand_after_a_failure_is_not_deleted_again():
    class Unable(InMemorySaver):
        def delete_thread(self, thread_id):
            raise NotImplementedError

    chat = with_memory(react()[1], SimpleMemory(), checkpointer=(saver := Unable()))
    chat.invoke(ask("Hello", user_id="u"), thread())
    with pytest.raises(NotImplementedError):
        chat.forget(user_id="u")
    assert chat.get_state(thread()).values["messages"][0].text == "Hello"
    InMemorySaver.delete_thread(saver, "t")
    assert chat.forget(user_id="u") == 0


@pytest.mark.parametrize("earlier", [0, 1])
def test_it_wins_against_a_running_turn_that_appends_to_a_transcript(earlier):
    def reply(messages):
        if messages[-1].text.startswith("Running"):
            chat.forget(user_id="u")
        return "Okay."

    chat = with_memory(transcript_agent(model := StandInModel(reply=reply), saver := InMemorySaver()), SimpleMemory())
    for _ in range(earlier):
        chat.invoke(ask("My code is ZQ41", user_id="u"), thread())
    result = chat.invoke(ask("Running, with ZQ41", user_id="u"), thread(), durability="sync")
    assert result["messages"][-1].text == "Okay."
    assert "ZQ41" not in repr(vars(saver)) and chat.memory.sessions() == []
    chat.invoke(ask("Again", user_id="u"), thread())
    assert texts(model.prompts[-1]) == ["Again"]


@pytest.mark.parametrize("version", [1, 2])
def test_threads_of_earlier_releases_are_found_with_one_search(saver, db, version, monkeypatch):
    def run_as_released(name, session, user, **configurable):
        fields = [version, session, user, f"root{name}:1:key:", [], *[None, "", []] * (version - 1)]
        marker = {} if configurable else {"conversational_turn": json.dumps(fields)}
        agent.invoke({"messages": ["My code is ZQ41"]}, thread(name, **marker, **configurable))

    model, agent = react(checkpointer=saver)
    memory = SimpleMemory(db)
    for number in range(120):
        run_as_released(f"t{number}", f"s{number % 60}", f"u{number % 40}")
    run_as_released("off", None, None, user_id="u1", conversational_options='{"enabled": false}')
    run_as_released("ownerless", "claimed", None)
    agent.invoke({"messages": ["The bare agent had the last word"]}, thread("t41"))
    exchange(memory, "Hello", session_id="claimed", user_id="u1")
    chat, before = with_memory(agent, memory), threads_of(saver)
    assert chat.forget(user_id="u1") == 2
    assert before - threads_of(saver) == {"t1", "t41", "t81", "off", "ownerless"}

    listed, original = [], type(saver).list
    monkeypatch.setattr(type(saver), "list", lambda *given, **more: listed.append(1) or original(*given, **more))
    with_memory(agent, SimpleMemory(db)).forget(session_id="s2")
    assert len(listed) < 10 and {"t2", "t62"}.isdisjoint(threads_of(saver))
    exchange(memory, "Hello", session_id="s3", user_id="u3")
    memory.forget(session_id="s3")
    chat.invoke(ask("Again", "s3", user_id="u3"), thread("t3"))
    assert "ZQ41" not in seen(model)


def test_a_hosted_memory_that_can_forget():
    class Hosted(Memory):
        def __init__(self):
            pass

        def recall(self, query, **arguments):
            return Recall()

        def add(self, messages, **arguments):
            return Turn()

        def forget(self, *, session_id=None, user_id=None):
            return 7

    chat = with_memory(react()[1], Hosted(), checkpointer=(saver := InMemorySaver()))
    fill(chat)
    assert chat.forget(session_id="a") == 7 and threads_of(saver) == {"t3", "t4", "t5", "a"}
