"""The `Memory` table, on SQLite and on PostgreSQL."""

import asyncio
import pickle
from datetime import UTC, date, datetime

import pytest
from helpers import WordHash, age_out, excerpts, exchange, texts
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage

from conversational import ConversationalError, SessionOwnerError, SimpleMemory, StorageError, VectorMemory


@pytest.fixture
def memory(location):
    with VectorMemory(location, embedder=WordHash()) as memory:
        yield memory


def test_add_keeps_ids_names_and_times_and_stores_an_id_once(memory):
    messages = [HumanMessage("Hi", id="q", name="Ann"), AIMessage("Hello", id="a", response_metadata={"model": "m"})]
    turn = memory.add(messages, session_id=7, at="2024-05-24T12:00+02:00")
    assert memory.add([*messages, messages[0]], session_id="7").id == turn.id
    assert memory.history(7) == turn.messages == messages
    assert (memory.history(7, limit=1), memory.history(7, limit=0), memory.count(7)) == (messages[1:], [], 2)
    assert [(s.session_id, s.user_id, s.updated_at) for s in memory.sessions()] == [
        ("7", None, datetime(2024, 5, 24, 10, tzinfo=UTC))
    ]


@pytest.mark.parametrize(
    "text",
    ["a\0b", "lone \ud83d surrogate", "👩‍👩‍👧 ok", "\u202eשלום עולם", " " * 1_000_000 + "x", "<|endoftext|>"],
    ids=range(6),
)
def test_odd_text_never_costs_a_turn(memory, text):
    memory.add([HumanMessage(text, name=text[:9]), ("assistant", text)], session_id="s")
    assert texts(memory.history("s")) == [text, text]
    recall = memory.recall(text, session_id="s")
    assert len(recall.history) == 2 and not recall.errors and memory.flush()


@pytest.mark.parametrize(
    ("messages", "arguments", "hint"),
    [
        ([], {}, "empty"),
        (None, {}, "list"),
        (["Secret", ("narrator", "Secret")], {}, "Item 2"),
        (["Secret", RemoveMessage("x")], {}, "cannot be stored"),
        (["Secret" * 1_000_000], {}, "5,000,000"),
        (["Secret"], {"at": "last week"}, "ISO 8601"),
        (["Secret"], {"user_id": "a\0"}, "NUL"),
    ],
    ids=range(7),
)
def test_a_bad_turn_is_refused_whole(memory, messages, arguments, hint):
    with pytest.raises(ValueError, match=hint) as raised:
        memory.add(messages, session_id="s", **arguments)
    assert "Secret" not in str(raised.value) and memory.sessions() == []


def test_ids_match_exactly(memory):
    names = ["john_doe", "john-doe", "John", "john", "%", "a:b", "../x", "😀" * 512]
    for name in names:
        memory.add([HumanMessage(f"secret of {name}", id=name)], session_id=name, user_id=name)
    for name in names:
        assert [hit.session_id for hit in memory.search("secret", user_id=name, min_similarity=0)] == [name]
        assert texts(memory.recall("secret", session_id=name, user_id=name).history) == [f"secret of {name}"]
        assert memory.forget(session_id=name) == 1


def test_only_the_owner_uses_a_session(memory):
    exchange(memory, "Mine", user_id="ann")
    for user in ("bob", None):
        with pytest.raises(SessionOwnerError):
            exchange(memory, "Theirs", user_id=user)
        with pytest.raises(SessionOwnerError):
            memory.recall("Mine", session_id="s", user_id=user)
    for attempt in (lambda **ids: memory.search("Mine", **ids), memory.pins, lambda **ids: memory.pin("k", "v", **ids)):
        with pytest.raises(SessionOwnerError):
            attempt(session_id="s", user_id="bob")
    assert memory.forget(session_id="s", user_id="bob") == 0


def test_forget_erases_what_matches_every_filter(memory):
    for session, user in (("a", "ann"), ("b", "ann"), ("c", "bob")):
        exchange(memory, "Old", session_id=session, user_id=user, at=date(2020, 1, 1))
        turn = exchange(memory, "New", session_id=session, user_id=user)
        memory.pin("k", "session's", session_id=session)
        memory.pin("k", "user's", user_id=user)
    assert memory.forget(turn_id=turn.id, user_id="ann") == 0
    assert memory.forget(user_id="ann", before=date(2021, 1, 1)) == 4
    assert memory.forget(before="2021-01-01", all_sessions=True) == 2
    assert memory.pins(session_id="a") == {"k": "session's"}
    assert memory.forget(user_id="ann") == 4
    assert memory.pins(session_id="a") == memory.pins(user_id="ann") == {}
    assert memory.forget(session_id="c") == 2
    assert (memory.pins(session_id="c"), memory.pins(user_id="bob"), memory.sessions()) == ({}, {"k": "user's"}, [])


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"all_sessions": True},
        {"session_id": None},
        {"user_id": ""},
        {"session_id": "s", "turn_id": None},
        {"before": "2999-01-01"},
        {"session_id": "s", "before": None},
    ],
)
def test_a_filter_never_widens_by_accident(filters):
    memory = SimpleMemory()
    exchange(memory, "Keep me")
    with pytest.raises(ValueError):
        memory.forget(**filters)
    assert memory.count("s") == 2


def test_a_copied_session_goes_its_own_way(memory, location):
    exchange(memory, "Shared start", user_id="u")
    memory.pin("k", "v", session_id="s")
    assert memory.copy_session("s", "fork") == 2
    assert memory.undo("s") == 2 and memory.undo("s") == 0
    with pytest.raises(ValueError, match="already has"):
        memory.copy_session("s", "fork")
    with VectorMemory(location, embedder=WordHash()) as other:
        assert excerpts(other.search("shared start", user_id="u"))[0] == "Shared start"
        assert other.pins(session_id="fork") == {"k": "v"}


def test_max_messages_drops_whole_turns_when_a_session_is_added_to(location):
    with SimpleMemory(location) as unlimited:
        age_out(unlimited)
        unlimited.pin("k", "v", session_id="s")
    with VectorMemory(location, embedder=WordHash(), max_messages=5) as memory:
        assert memory.count("s") == 8 and memory.search("bus late", session_id="s")
        exchange(memory, "Newest")
        assert texts(memory.history("s")) == ["A storm is forecast for the coast.", "Stay indoors.", "Newest", "Okay."]
        assert not any("bus" in text for text in excerpts(memory.search("bus late", session_id="s", min_similarity=0)))
        memory.add(["One long turn"] * 7, session_id="s")
        assert (memory.count("s"), memory.pins(session_id="s")) == (7, {"k": "v"})


def test_pins_are_in_every_turn_and_a_sessions_overrides_its_users(memory):
    memory.pin("allergy", "none", user_id="u")
    memory.pin("allergy", "peanuts", user_id="u")
    memory.pin("tone", "formal", user_id="u")
    memory.pin("tone", "casual", session_id="s", user_id="u")
    assert [pin.text for pin in memory.recall("Tungsten?", session_id="s", user_id="u").pinned] == ["peanuts", "casual"]
    assert memory.recall("Tungsten?", session_id="other").pinned == []
    assert (memory.unpin("tone", session_id="s"), memory.unpin("tone", session_id="s")) == (True, False)
    assert memory.pins(session_id="s", user_id="u") == {"allergy": "peanuts", "tone": "formal"}


def test_async_forms(memory):
    async def main():
        await memory.aadd(["The cat sleeps"], session_id="s")
        found, recall = await memory.asearch("cat", session_id="s"), await memory.arecall("cat", session_id="s")
        return (
            excerpts(found),
            texts(recall.history),
            texts(await memory.ahistory("s")),
            await memory.aforget(session_id="s"),
        )

    assert asyncio.run(main()) == (["The cat sleeps"],) * 3 + (1,)


def test_simple_memory_has_a_window_and_no_search():
    memory = SimpleMemory()
    exchange(memory, "The cat sleeps")
    age_out(memory)
    assert memory.recall("cat", session_id="s").relevant == []
    with pytest.raises(ConversationalError, match="VectorMemory"):
        memory.search("cat", session_id="s")


def test_nothing_turns_a_stored_memory_into_an_in_process_one(db):
    memory = SimpleMemory(db)
    with pytest.raises(ValueError, match="pickled"):
        pickle.dumps(memory)
    memory.close()
    memory.close()
    with pytest.raises(StorageError, match="closed"):
        exchange(memory, "Lost?")
    for location in ("", ":memory:", "redis://user:password@host", 5):
        with pytest.raises(ValueError, match="location") as raised:
            SimpleMemory(location)
        assert "password" not in str(raised.value)


def test_the_cache_stays_within_its_bound(db):
    with VectorMemory(db, embedder=WordHash(), cache_mb=1) as memory:
        for number in range(40):
            memory.add([f"marker{number} " + "filler words " * 4000], session_id=number)
        for number in range(40):
            assert memory.search(f"marker{number}", session_id=number)
            assert memory._engine.scopes.nbytes <= 1 << 20
