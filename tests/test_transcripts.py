"""Import, export and YAML settings."""

import json
from datetime import UTC, datetime

import pytest
from helpers import call, exchange, texts
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict

from conversational import ConversationalError, SessionOwnerError, SimpleMemory, load_options

PLAIN = [
    {"role": "user", "content": "Café?"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes"},
]
LINES = "\n".join(json.dumps(message, ensure_ascii=False) for message in PLAIN)


def node(parent, role, *parts, time=None, **more):
    message = {"author": {"role": role}, "content": {"parts": list(parts)}, "create_time": time, **more}
    return {"parent": parent, "message": message}


CHATGPT = [
    {
        "id": "newer",
        "create_time": 1_700_000_000,
        "current_node": "e",
        "mapping": {
            "root": {"parent": None, "message": None},
            "a": node("root", "system", ""),
            "b": node("a", "user", {"asset_pointer": "file"}, "Look", None),
            "regenerated": node("b", "assistant", "Abandoned"),
            "c": node("b", "assistant", "search()", recipient="browser"),
            "d": node("c", "tool", "Results"),
            "e": node("d", "assistant", "A cat", time=1_700_000_100.5),
        },
    },
    {"id": "older", "current_node": "x", "mapping": {"x": node(None, "user", "First", time=1_600_000_000)}},
]


@pytest.fixture
def write(tmp_path):
    def write(content):
        data = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / "file"

    return write


def test_a_dump_round_trips_everything(tmp_path, location):
    source, request = SimpleMemory(), call("weather", city="Oslo")
    said = [
        HumanMessage("Hi", name="Ann"),
        AIMessage("", tool_calls=[request]),
        ToolMessage("Cold", tool_call_id=request["id"], artifact=[1]),
    ]
    source.add(said, session_id="a", user_id="ann", at="2024-01-02T03:04:05.678901")
    exchange(source, "Line\u2028break", session_id="b")
    source.pin("k", "session's", session_id="empty")
    source.pin("k", "user's", user_id="ann")
    first, second = tmp_path / "1.jsonl", tmp_path / "2.jsonl"
    assert source.dump(first) == 5 and first.stat().st_mode & 0o77 == 0
    with SimpleMemory(location) as copy:
        assert (copy.load(first), copy.load(first)) == (5, 0)
        copy.dump(second)
        assert second.read_bytes() == first.read_bytes() and copy.history("a") == said


def test_filters_and_destinations(tmp_path):
    source, path = SimpleMemory(), tmp_path / "dump.jsonl"
    for user in ("ann", "bob"):
        exchange(source, f"I am {user}", session_id=f"{user}-1", user_id=user)
        source.pin("name", user, user_id=user)
    with pytest.raises(ValueError):
        source.dump(path, user_id=None)
    source.dump(path, user_id="ann")
    assert "bob" not in path.read_text()
    with pytest.raises(SessionOwnerError):
        source.load(path, session_id="bob-1")
    source.load(path, session_id="new", user_id="cy")
    assert (texts(source.history("new"))[0], source.pins(user_id="cy"), source.count("bob-1")) == (
        "I am ann",
        {"name": "ann"},
        2,
    )


def test_a_dump_never_overwrites_a_database(db):
    memory = SimpleMemory(db)
    exchange(memory, "Keep me")
    with pytest.raises(ValueError, match="database"):
        memory.dump(db)
    assert SimpleMemory(db).count("s") == 2


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        PLAIN,
        {"model": "any", "messages": PLAIN},
        messages_to_dict([HumanMessage("Café?"), AIMessage("yes"), HumanMessage("yes")]),
        "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n") + "\r\n",
        LINES.replace("\n", "\r"),
        LINES.encode("utf-16"),
        LINES.replace('"role": "user"', '"Role": "User"').replace("content", "CONTENT"),
    ],
    ids=range(8),
)
def test_ordinary_files_load_once(write, content):
    memory, path = SimpleMemory(), write(content)
    assert (memory.load(path, session_id="s"), memory.load(path, session_id="s")) == (3, 0)
    assert [(message.type, message.text) for message in memory.history("s")] == [
        ("human", "Café?"),
        ("ai", "yes"),
        ("human", "yes"),
    ]
    assert (memory.undo("s"), memory.undo("s")) == (1, 2)


def test_a_file_that_has_grown_adds_only_its_end(write):
    memory = SimpleMemory()
    assert [memory.load(write(messages), session_id="s") for messages in (PLAIN, PLAIN * 2)] == [3, 3]


@pytest.mark.parametrize(
    "time", ["2023-11-14T23:13:20+01:00", "2023-11-14 22:13:20", 1_700_000_000, "1700000000", 1_700_000_000_000]
)
def test_original_times_are_kept(write, time):
    memory = SimpleMemory()
    memory.load(write([{**PLAIN[0], "created_at": time}, PLAIN[1]]), session_id="s")
    assert memory.sessions()[0].updated_at == datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC)


def test_chatgpts_export(write):
    memory, path = SimpleMemory(), write(CHATGPT)
    assert memory.load(path, user_id="u") == 3
    assert texts(memory.history("newer")) == ["Look", "A cat"]
    assert [s.updated_at.timestamp() for s in memory.sessions("u")] == [1_700_000_100.5, 1_600_000_000]
    memory.load(path, session_id="one")
    assert texts(memory.history("one")) == ["First", "Look", "A cat"]


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (LINES + '\n{"role": "user", "content": "Secret"\n' + LINES, "line 4: this is not valid JSON"),
        (LINES + '\n\n{"role": "narrator", "content": "Secret"}', "line 5: This is not a message"),
        (LINES + '\n{"role": "user", "content": "Secret", "time": "01/02/2024"}', "line 4: 'time' .* ISO 8601"),
        (LINES + '\n"Secret"', "line 4: Expected an object"),
        (json.dumps(PLAIN)[:-1], "complete"),
        ("[" * 100_000, "nested too deeply"),
        (LINES.encode("cp1252"), "line 1, is not UTF-8"),
        (b"PK\x03\x04", "archive"),
        ("\n", "no messages"),
        ('{"format": "conversational", "version": 4}', "Upgrade"),
        ([{"current_node": "a", "mapping": {"a": node("a", "user", "Secret")}}], "damaged"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_by_line_and_nothing_is_imported(write, content, hint):
    memory = SimpleMemory()
    with pytest.raises(ConversationalError, match=hint) as raised:
        memory.load(write(content), session_id="s")
    assert memory.sessions() == [] and "Secret" not in str(raised.value)


def test_a_file_with_no_session_needs_one(write):
    with pytest.raises(ValueError, match="session_id"):
        SimpleMemory().load(write(PLAIN))


def test_a_large_file_streams_with_progress(write):
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"{n} é " * 200} for n in range(3000)]
    memory, progress = SimpleMemory(), []
    memory.load(write(messages), session_id="s", progress=lambda *pair: progress.append(pair))
    assert texts(memory.history("s")) == [message["content"] for message in messages]
    assert len(progress) > 1 and progress[-1] == (3000, 3000)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("min_similarity: 0.6\nmax_context_tokens: null", {"min_similarity": 0.6, "max_context_tokens": None}),
        ("\ufeffPlacement: None\r\n\r\nshort-term-messages: '0'\r\n", {"placement": "none", "short_term_messages": 0}),
        ("cog:\n  name: x\n  agents: [a, b]", {"short_term_messages": 20, "long_term_messages": 20}),
        ("chat_memory_enabled: No", {"enabled": False, "short_term_messages": 20, "long_term_messages": 20}),
        (
            "cog:\n\tchat_history_max_results: 0\n\tchat_history_max_retrieval: 0",
            {"short_term_messages": None, "long_term_messages": 0},
        ),
    ],
)
def test_options_from_yaml(write, text, expected):
    assert load_options(write(text)) == expected


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("enabled: true\nshort_term_mesages: 3", "line 2.*Did you mean 'short_term_messages'"),
        ("cog:\n  chat_history_max_result: 3", "Did you mean 'chat_history_max_results'"),
        ("chat_history_max_results: -1", "chat_history_max_results must be"),
        ("enabled: true\nchat_memory_enabled: false", "twice"),
        ("min_similarity: 0,5", "0 to 1"),
        ("short_term_messages:", "no value"),
        ("- a list", "name: value"),
        ("a: [", "not valid YAML"),
        ("a: " + "[" * 200, "nested"),
    ],
)
def test_bad_yaml_names_the_fix(write, text, hint):
    with pytest.raises(ValueError, match=hint):
        load_options(write(text))


def test_merging_loses_no_message_and_mixes_no_users(write):
    memory = SimpleMemory()
    lines = [{"role": "user", "content": f"{name}{n}", "id": n, "session_id": name} for n in "12" for name in "abc"]
    assert [memory.load(write(lines), session_id=name) for name in ("one", "two")] == [6, 6]
    assert memory.forget(turn_id=memory.add([memory.history("one")[0]], session_id="one").id) == 2
    assert memory.count("two") == 6
    with pytest.raises(SessionOwnerError, match="several users"):
        memory.load(write([{**line, "user_id": line["session_id"]} for line in lines]), user_id="a")


def test_loading_again_under_max_messages_pushes_out_nothing_newer(tmp_path):
    def write(turns):
        lines = [{"role": role, "content": f"{n}", "at": n} for n in range(turns) for role in ("user", "assistant")]
        path.write_text(json.dumps(lines))

    path, memory = tmp_path / "chat.json", SimpleMemory(max_messages=4)
    write(5)
    assert [memory.load(path, session_id="s") for _ in range(2)] == [4, 0]
    write(6)
    assert memory.load(path, session_id="s") == 2 and texts(memory.history("s")) == ["4", "4", "5", "5"]
    for live in ("a", "b"):
        exchange(memory, live, live)
        assert memory.load(path, session_id="s") == 0
    assert texts(memory.history("s")) == ["a", "a", "b", "b"]
    exchange(memory, "c", "c", session_id="t")
    assert memory.load(path, session_id="t") == 2 and texts(memory.history("t")) == ["c", "c", "5", "5"]
