"""`max_age` and `pin(until=)`. Time is moved on by patching the clock, so that no test waits."""

import gc
import io
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
from helpers import FRONT_ENDS, ask, echo, excerpts, exchange, react, seen, texts, thread, with_front_end
from langgraph.checkpoint.memory import InMemorySaver

from conversational import InvalidInputError, SimpleMemory, VectorMemory, with_memory
from conversational.backends.sqlite import SQLiteBackend
from conversational.memory.expiry import Expiry
from conversational.testing import StandInModel
from examples.own_backend import JsonFileBackend

DAY = 86400


@pytest.fixture
def wait_days(monkeypatch):
    real, ahead = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real() + sum(ahead) * DAY)
    return ahead.append


@pytest.fixture(params=["in process", "db", "postgres", "six methods"])
def anywhere(request, tmp_path):
    if request.param in ("db", "postgres"):
        return str(request.getfixturevalue(request.param))
    return JsonFileBackend(tmp_path / "m.json") if request.param == "six methods" else None


def everything(memory):
    memory.dump(file := io.StringIO())
    recall = memory.recall("Where is the marzipan?", session_id="s", user_id="u", profile=True, min_similarity=0)
    explained = memory.recall("Hello", session_id="s", user_id="u", explain="marzi").dropped
    found = memory.search("marzipan", user_id="u", min_similarity=0)
    return str([recall, explained, found, memory.browse(user_id="u"), memory.history("s"), file.getvalue()])


@pytest.mark.parametrize("can_erase", [True, False])
def test_an_old_message_is_gone_from_that_moment(anywhere, wait_days, monkeypatch, can_erase):
    with VectorMemory(anywhere, max_age=timedelta(days=90)) as memory:
        exchange(memory, "I hide the marzipan in the piano.", user_id="u")
        exchange(memory, "I sell marzipan on Fridays.", session_id="old", user_id="u")
        memory.pin("shop", "marzipan stall", session_id="old"), memory.pin("name", "Ana", user_id="u")
        wait_days(60)
        exchange(memory, "I keep bees.", user_id="u")
        assert "piano" in everything(memory)
        if not can_erase:
            monkeypatch.setattr(Expiry, "_erase_a_batch", lambda self, session_id: False)
        wait_days(31)
        assert "marzipan" not in everything(memory) and "bees" in everything(memory)
        assert [session.session_id for session in memory.sessions("u")] == ["s"]
        assert memory.pins(session_id="old", user_id="u") == {"name": "Ana"}
        assert not can_erase or memory.count("s") == 2


def test_flush_erases_for_users_who_never_return_and_leaves_no_byte(db, wait_days):
    notes = StandInModel(
        reply=lambda messages: '{"facts": [{"text": "Sells marzipan", "sources": [1]}], "summary": ""}'
    )
    with VectorMemory(db, max_age=1, notes=notes) as memory:
        exchange(memory, "I sell marzipan.", user_id="u"), memory.pin("marzipan", "marzipan", session_id="s")
        assert memory.flush() and memory.notes(user_id="u")
        wait_days(2)
        assert memory.flush()
        assert b"marzipan" not in b"".join(path.read_bytes() for path in db.parent.iterdir())


def test_opening_a_memory_erases_in_the_background(db):
    with SimpleMemory(db) as plain:
        exchange(plain, "Old", at=time.time() - 10 * DAY), exchange(plain, "New")
        with SimpleMemory(db, max_age=5):
            for _ in range(3000):
                if plain.count("s") == 2:
                    break
                time.sleep(0.01)
        assert texts(plain.history("s"))[0] == "New"


def test_a_memory_that_is_dropped_ends_its_thread():
    before = set(threading.enumerate())
    SimpleMemory(max_age=timedelta(seconds=1))
    gc.collect()
    for started in set(threading.enumerate()) - before:
        started.join(60)
        assert not started.is_alive()


def test_a_sweep_reads_only_what_expires(db, wait_days, monkeypatch):
    with SimpleMemory(db, max_age=10) as memory:
        for number in range(200):
            exchange(memory, f"Text {number}", session_id=number, user_id=f"u{number}")
        exchange(memory, "Old", session_id=7, user_id="u7", at=time.time() - 9 * DAY)
        rows = []
        for name in ("_records", "sessions"):
            method = getattr(SQLiteBackend, name)
            monkeypatch.setattr(SQLiteBackend, name, lambda *a, m=method, **k: rows.extend(r := m(*a, **k)) or r)
        wait_days(2)
        assert memory.flush() and len(rows) < 30 and memory.count(7) == 2


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_thread_shows_nothing_that_has_expired(front_end, wait_days):
    model = StandInModel(reply=echo)
    with SimpleMemory(max_age=30) as memory:
        chat = with_front_end(front_end, model, memory, checkpointer=InMemorySaver())
        chat.invoke(ask("An incognito secret"), thread(memory_options={"store": False}))
        chat.invoke(ask("Marzipan weather?"), thread())
        wait_days(20)
        chat.invoke(ask("Bees"), thread())
        wait_days(20)
        chat.invoke(ask("Hello"), thread())
        assert texts(model.prompts[-1])[0] == "Bees" and "Marzipan" not in seen(model) and "Sunny" not in seen(model)
        wait_days(31)
        assert chat.invoke(ask("Back again"), thread())["memory_report"]["stored"]
        assert texts(model.prompts[-1]) == ["Back again"]


@pytest.mark.parametrize("saver", [None, InMemorySaver()])
def test_what_expires_during_a_turn_does_not_cost_its_reply(saver, wait_days):
    def reply(messages):
        if messages[-1].text == "Second":
            wait_days(2), memory.flush()
        return "Okay."

    with SimpleMemory(max_age=1) as memory:
        chat = with_memory(react(reply)[1], memory, checkpointer=saver)
        chat.invoke(ask("First"), thread())
        assert chat.invoke(ask("Second"), thread())["memory_report"]["errors"] == []
        assert texts(memory.history("s")) == ["Second", "Okay."]


def test_an_import_leaves_out_what_has_expired():
    source = SimpleMemory()
    exchange(source, "Old", session_id="old", at="2020-01-01"), source.pin("k", "Old", session_id="old")
    exchange(source, "New"), source.dump(file := io.StringIO())
    with SimpleMemory(max_age=90) as memory:
        assert memory.load(io.StringIO(file.getvalue())) == 2 and memory.pins(session_id="old") == {}
        assert excerpts(memory.browse(session_id="s")) == ["Okay.", "New"]


def test_a_pin_lapses_and_its_time_survives_a_dump(anywhere, wait_days):
    monday = datetime.now(UTC).replace(microsecond=0) + timedelta(days=3)
    with SimpleMemory(anywhere) as memory, SimpleMemory() as other:
        memory.pin("warehouse", "Closed until Monday", user_id="u", until=monday)
        memory.pin("odd", "\x02until 1.0\x03text", user_id="u")
        memory.dump(file := io.StringIO()), other.load(io.StringIO(file.getvalue()))
        assert other.recall("Hi", session_id="s", user_id="u").pinned[1].until == monday
        assert memory.pins(user_id="u")["warehouse"] == "Closed until Monday"
        wait_days(4)
        for each in (memory, other):
            assert each.pins(user_id="u") == {"odd": "\x02until 1.0\x03text"} and not each.unpin(
                "warehouse", user_id="u"
            )


def test_flush_erases_a_lapsed_pin(db, wait_days):
    with SimpleMemory(db) as memory:
        memory.pin("k", "marzipan", user_id="u", until=time.time() + DAY)
        wait_days(2), memory.flush()
        assert b"marzipan" not in b"".join(path.read_bytes() for path in db.parent.iterdir())


def test_forgetting_by_time_takes_the_pins_of_a_session_that_it_empties(anywhere):
    with SimpleMemory(anywhere) as memory:
        for name in ("old", "mixed"):
            exchange(memory, "Old", session_id=name, at="2020-01-01"), memory.pin("k", "Text", session_id=name)
        exchange(memory, "New", session_id="mixed")
        memory.forget(before="2021-01-01", all_sessions=True)
        assert (memory.pins(session_id="old"), memory.pins(session_id="mixed")) == ({}, {"k": "Text"})


@pytest.mark.parametrize("wrong", [0, -1, True, "90", float("nan"), timedelta(0)])
def test_max_age_is_checked(wrong):
    with pytest.raises(InvalidInputError, match="max_age"):
        SimpleMemory(max_age=wrong)


def test_what_was_trimmed_does_not_outlast_its_age_in_a_thread(wait_days):
    model = StandInModel(reply=echo)
    with SimpleMemory(max_age=30, max_messages=2) as memory:
        chat = with_front_end("wrapper", model, memory, checkpointer=InMemorySaver())
        for text in ("Marzipan", "Bees", "Wasps"):
            chat.invoke(ask(text), thread())
            wait_days(20)
        assert "Marzipan" not in seen(model) and "Bees" in seen(model)


@pytest.mark.parametrize("until", [7, timedelta(days=7)])
def test_until_is_no_duration(until):
    with pytest.raises(InvalidInputError, match="duration"):
        SimpleMemory().pin("offer", "Ten percent off", user_id="u", until=until)
