"""Listing, editing, filtering and erasing, on every built-in backend."""

import asyncio
import io
import runpy
import threading

import pytest
from helpers import ROOT, WordHash, age_out, ask, call, excerpts, exchange, react, seen, texts
from langchain_core.messages import AIMessage, HumanMessage

from conversational import (
    InvalidInputError,
    SessionOwnerError,
    SimpleMemory,
    VectorMemory,
    load_options,
    memory_tools,
    with_memory,
)

JsonFileBackend = runpy.run_path(ROOT / "examples/own_backend.py")["JsonFileBackend"]


@pytest.fixture(params=["in process", "sqlite", "chroma", "postgres", "pgvector"])
def any_memory(request):
    fixture = {"sqlite": "db", "chroma": "db", "postgres": "postgres", "pgvector": "postgres"}.get(request.param)
    index = request.param if request.param in ("chroma", "pgvector") else "exact"
    location = fixture and request.getfixturevalue(fixture)
    with VectorMemory(location, embedder=WordHash(512), index=index, related_cosine=0.3) as memory:
        yield memory


def test_browse_lists_a_scope_newest_first(any_memory):
    for day, session in ((3, "a"), (1, "b"), (2, "a")):
        any_memory.add([f"Day {day}"], session_id=session, user_id="u", at=f"2024-05-0{day}", metadata={"day": day})
    any_memory.add(["Another's"], session_id="c", user_id="v")

    def days(**filters):
        return [int(hit.message.text[-1]) for hit in any_memory.browse(**{"user_id": "u"} | filters)]

    assert days() == [3, 2, 1] and days(limit=1, offset=1) == [2] and days(session_id="b") == [1]
    assert days(after="2024-05-02", before="2024-05-03") == [2] and days(where={"day": [1, 3.0, "2", True]}) == [3, 1]
    [hit] = any_memory.browse(session_id="b")
    assert (hit.at.day, hit.session_id, hit.metadata) == (1, "b", {"day": 1}) and hit.turn_id
    with pytest.raises(SessionOwnerError):
        any_memory.browse(session_id="c", user_id="u")
    with pytest.raises(InvalidInputError, match="scope"):
        any_memory.browse()


def test_a_filter_is_exact_however_many_nearer_messages_it_hides(any_memory):
    any_memory.add([f"red green blue {number}" for number in range(1300)], session_id="s", metadata={"team": "hr"})
    any_memory.add([("assistant", "Which red thing?")], session_id="s", metadata={"team": "hr"})
    any_memory.add(["red"], session_id="s", metadata={"team": "sales"}, at="2020-01-01")
    any_memory.add([("assistant", "Fine, red")], session_id="s")
    any_memory.flush()
    for filters in ({"where": {"team": "sales"}}, {"before": "2021-01-01"}):
        [hit] = any_memory.search("red green blue", session_id="s", **filters)
        assert (hit.excerpt, hit.partner, hit.metadata) == ("red", None, {"team": "sales"}) and hit.cosine > 0.5
    assert any_memory.search("red", session_id="s", where={"team": []}) == []
    recall = any_memory.recall(
        "red thing", session_id="s", where={"team": "sales"}, profile=True, short_term_messages=0
    )
    assert "Which" not in str(recall) and "green" not in str(recall)


def test_an_edit_keeps_its_place_and_is_what_is_found(any_memory):
    image = {"type": "image", "url": "https://images.example/cat.png"}
    old = HumanMessage([{"type": "text", "text": "I live in Ghent"}, image], id="m", additional_kwargs={"raw": "Ghent"})
    any_memory.add([old, ("assistant", "Nice")], session_id="s", user_id="u", at="2024-05-24", metadata={"a": 1})
    age_out(any_memory, user_id="u")
    assert any_memory.search("Ghent", user_id="u")
    any_memory.edit("m", "I live in Porto", session_id="s", user_id="u")
    assert any_memory.history("s")[0].content == [{"type": "text", "text": "I live in Porto"}, image]
    assert "Ghent" not in str(any_memory.history("s")) and any_memory.search("Ghent", user_id="u") == []
    hit = any_memory.search("I live in Porto", user_id="u")[0]
    assert (hit.message.id, hit.at.day, hit.metadata, hit.cosine) == ("m", 24, {"a": 1}, pytest.approx(1))
    with pytest.raises(SessionOwnerError):
        any_memory.edit("m", "Defaced", session_id="s", user_id="v")
    for message_id, text in (("missing", "Text"), ("m", " ")):
        with pytest.raises(InvalidInputError):
            any_memory.edit(message_id, text, session_id="s")


def test_another_process_sees_an_edit_and_no_byte_of_the_old_text_stays(location, db):
    with VectorMemory(location, embedder=WordHash()) as reader, SimpleMemory(location) as editor:
        message = exchange(editor, "I live in Ghent", user_id="u").messages[0]
        editor.dump(before := io.StringIO())
        assert reader.search("Ghent", user_id="u") and reader.history("s")
        editor.edit(message.id, "I live in Porto", session_id="s")
        assert editor.load(io.StringIO(before.getvalue())) == 0
        assert texts(reader.history("s")) == ["I live in Porto", "Okay."]
        assert excerpts(reader.search("live", user_id="u"))[0] == "I live in Porto"
        assert not any(b"Ghent" in file.read_bytes() for file in db.parent.iterdir())


def test_forget_by_message_and_by_metadata(any_memory):
    first = exchange(any_memory, "One", user_id="u", metadata={"agent": "hr"})
    exchange(any_memory, "Two", user_id="u", metadata={"agent": "sales"})
    any_memory.pin("kept", "yes", user_id="u")
    assert any_memory.forget(user_id="v", message_id=first.messages[0].id) == 0
    assert any_memory.forget(user_id="u", message_id=first.messages[0].id) == 1
    assert any_memory.forget(user_id="u", where={"agent": "sales"}) == 2
    for filters in (
        {"message_id": "m"},
        {"where": {"a": 1}},
        {"user_id": "u", "where": {}},
        {"user_id": "u", "where": None},
    ):
        with pytest.raises(InvalidInputError):
            any_memory.forget(**filters)
    assert texts(any_memory.history("s")) == ["Okay."] and any_memory.pins(user_id="u")


@pytest.mark.parametrize("kind", [io.StringIO, io.BytesIO])
def test_metadata_survives_export_and_import_through_open_files(any_memory, kind):
    metadata = {"agent": "hr é", "ticket": 7, "urgent": False, "score": 0.5}
    exchange(any_memory, "Olá", user_id="u", metadata=metadata)
    file = kind()
    assert any_memory.dump(file, user_id="u") == 2
    file.seek(0)
    assert (other := SimpleMemory()).load(file) == 2 and not file.closed
    assert [(hit.message, hit.metadata) for hit in other.browse(user_id="u")] == [
        (message, metadata) for message in reversed(any_memory.history("s"))
    ]


@pytest.mark.parametrize(
    "metadata", [{"a": {"b": 1}}, {"a": None}, {"a": float("nan")}, {1: 2}, "a", {"a": "x" * 5000}]
)
def test_metadata_must_be_flat(metadata):
    with pytest.raises(InvalidInputError, match="metadata"):
        SimpleMemory().add(["Hello"], session_id="s", metadata=metadata)


def test_options_of_lists_and_dicts_come_from_yaml(tmp_path):
    (tmp_path / "chat.yaml").write_text(
        'where: {agent: [hr, "7", 7]}\nmetadata:\n  live: TRUE\ntrusted_callers: [a, b]'
    )
    expected = {"where": {"agent": ["hr", "7", 7]}, "metadata": {"live": True}, "trusted_callers": ["a", "b"]}
    assert load_options(tmp_path / "chat.yaml") == expected


def test_a_six_method_backend_keeps_metadata_and_says_what_edit_needs(tmp_path):
    memory = VectorMemory(JsonFileBackend(tmp_path / "log.json"), embedder=None)
    message = exchange(memory, "I keep bees", metadata={"agent": "hr"}).messages[0]
    assert memory.search("bees", session_id="s", where={"agent": "hr"})[0].metadata == {"agent": "hr"}
    with pytest.raises(InvalidInputError, match="replace_record"):
        memory.edit(message.id, "I keep wasps", session_id="s")
    assert memory.forget(session_id="s", message_id=message.id) == 1


def test_metadata_passes_through_an_add_that_does_not_know_of_it():
    class Prefixing(SimpleMemory):
        def add(self, messages, *, session_id, user_id=None, at=None):
            return super().add(messages, session_id=f"tenant/{session_id}")

    chat = with_memory(react()[1], Prefixing(), metadata={"agent": "hr"})
    chat.invoke(ask("Hello"))
    assert chat.memory.browse(session_id="tenant/s")[0].metadata == {"agent": "hr"}


def test_a_retriever_gives_documents(memory):
    exchange(memory, "I keep bees.", user_id="u", metadata={"agent": "hr"})
    retriever = memory.as_retriever(user_id="u", limit=1, where={"agent": "hr"})
    [document] = retriever.invoke("honey")
    assert (document.page_content, document.metadata["agent"], document.metadata["role"]) == (
        "I keep bees.",
        "hr",
        "user",
    )
    assert asyncio.run(retriever.ainvoke("honey")) == [document]
    with pytest.raises(InvalidInputError, match="scope"):
        memory.as_retriever()


@pytest.mark.parametrize("unfinished", [False, True])
def test_the_forget_tool_erases_within_its_scope_and_keeps_no_request(memory, unfinished):
    def forget(query):
        requests.append(call("forget_memory", query=query))
        report = chat.invoke(ask(f"Forget what I said about the {query}", "now", user_id="u"))["memory_report"]
        assert not report["stored"] and memory.count("now") == 0
        return model.prompts[-1][-1].text

    requests = []
    model, agent = react(
        lambda _: AIMessage("", tool_calls=[requests.pop()]) if requests else "Gone",
        memory_tools(memory, allow_forget=True),
    )
    chat = with_memory(agent, memory, store_unfinished=unfinished)
    exchange(memory, "Sam has a debt of 6,000.", "That is a lot to owe.", user_id="u")
    exchange(memory, "My debts are paid.", session_id="theirs", user_id="v")
    memory.add([f"The garden, part {number}" for number in range(21)], session_id="s", user_id="u")
    assert forget("Debt").startswith("Erased 2 messages") and "6,000" not in model.prompts[-1][-1].text
    assert "Nothing was erased" in forget("garden") and "Nothing was erased" in forget("submarine")
    assert (memory.count("s"), memory.count("theirs")) == (21, 2)
    assert "forget_memory" not in [tool.name for tool in memory_tools(memory)] and seen(model)


def test_a_recall_explains_one_message(memory):
    def why(wanted, question="What is my locker code?", **options):
        [dropped] = memory.recall(question, session_id="s", explain=wanted, **options).dropped
        return dropped.reason

    code = exchange(memory, "My locker code is 7741.", metadata={"agent": "hr"}).messages[0]
    exchange(memory, "My locker is the blue one.")
    age_out(memory)
    assert "as a hit" in why(code.id) and "window" in why("storm") and "no such message" in why("zebra")
    assert "too low" in why("the bus") and "rank higher" in why("blue one", long_term_messages=1)
    assert "where" in why("7741", where={"agent": "sales"}) and "budget" in why("7741", max_context_tokens=5)
    assert "too low" in memory.recall("locker", session_id="s", explain="the bus")._repr_html_()


@pytest.mark.parametrize("filters", [{"where": {"agent": "sales"}}, {"before": "2021-01-01"}])
def test_a_filter_covers_what_is_stored_while_the_query_is_embedded(filters):
    def meanwhile(texts):
        if texts == ["What is my salary?"] and not memory.count("hr"):
            threading.Event().wait(0.05)  # The search reads its scope meanwhile.
            exchange(memory, "My salary is 91,000.", session_id="hr", user_id="u", metadata={"agent": "hr"})
            memory.recall("", session_id="hr", user_id="u")

    with VectorMemory(embedder=(embedder := WordHash()), related_cosine=0.3) as memory:
        exchange(memory, "My salary is secret.", user_id="u", metadata={"agent": "sales"}, at="2020-01-01")
        memory.flush()
        embedder.before = meanwhile
        if "where" in filters:
            found = memory.recall("What is my salary?", session_id="new", user_id="u", profile=True, **filters)
        else:
            found = memory.search("What is my salary?", user_id="u", **filters)
        assert "secret" in repr(found) and "91,000" not in repr(found) and memory.count("hr")


@pytest.mark.parametrize("index", ["exact", "pgvector"])
def test_an_edit_wins_against_another_worker_that_is_embedding_the_old_text(location, index):
    def wait_for_the_edit(texts):
        if "red green blue" in texts and not started.is_set():
            started.set()
            assert edited.wait(30)

    index = index if "postgres" in location else "exact"
    started, edited, slow = threading.Event(), threading.Event(), WordHash()
    slow.before = wait_for_the_edit
    with (
        VectorMemory(location, embedder=slow, index=index) as worker,
        VectorMemory(location, embedder=WordHash(), index=index) as editor,
    ):
        [message] = worker.add([("assistant", "red green blue")], session_id="s").messages
        assert started.wait(30)
        editor.edit(message.id, "one two three", session_id="s")
        assert editor.flush()
        edited.set()
        assert worker.flush()
    with VectorMemory(location, embedder=WordHash(), index=index) as reader:
        assert reader.search("red green blue", session_id="s") == []
        assert reader.search("one two three", session_id="s")[0].cosine == pytest.approx(1)
