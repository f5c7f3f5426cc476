"""Other programs' exports, as people have them. The samples are model-written."""

import io
import json
import zipfile

import pytest
from helpers import texts
from langchain_core.messages import AIMessageChunk, HumanMessage, messages_to_dict

from conversational import InvalidInputError, SimpleMemory
from conversational.transcripts import sources


def chatgpt(name, *messages):
    mapping = {
        f"{name}{n}": {
            "parent": n and f"{name}{n - 1}",
            "message": {"author": {"role": role}, "content": {"parts": [text]}},
        }
        for n, (role, text) in enumerate(messages)
    }
    return {"id": name, "title": "Chat", "create_time": 1_700_000_000, "mapping": mapping}


CLAUDE = [
    {
        "uuid": "c",
        "name": "Bees",
        "created_at": "2023-11-14T22:13:20Z",
        "chat_messages": [
            {"uuid": "1", "sender": "human", "text": "I keep bees", "content": []},
            {"uuid": "2", "sender": "assistant", "text": " ", "content": [{"type": "tool_use"}]},
            {
                "uuid": "3",
                "sender": "assistant",
                "text": "",
                "content": [{"type": "thinking"}, {"type": "text", "text": "Olé"}],
            },
        ],
    },
    {"uuid": "empty", "name": "", "chat_messages": []},
]
SHAREGPT = [{"id": "c", "conversations": [{"from": "human", "value": "I keep bees"}, {"from": "gpt", "value": "Olé"}]}]
SAMPLES = {
    "claude": CLAUDE,
    "sharegpt": SHAREGPT,
    "chatgpt": [chatgpt("c", ("user", "I keep bees"), ("assistant", "Olé"))],
}


def shouted(value, key=""):
    if isinstance(value, dict):
        return {name if key == "mapping" else name.upper(): shouted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [shouted(item) for item in value]
    return f" {value.title()} " if key in ("sender", "from", "role") else value


@pytest.mark.parametrize("form", ["plain", "BOM and CRLF", "UTF-16", "other case", "JSON Lines"])
@pytest.mark.parametrize("name", SAMPLES)
def test_an_export_reads_in_any_ordinary_form(name, form, tmp_path):
    sample = shouted(SAMPLES[name]) if form == "other case" else SAMPLES[name]
    text = (
        "\n\n".join(map(json.dumps, sample))
        if form == "JSON Lines"
        else json.dumps(sample, indent=1, ensure_ascii=False)
    )
    encoding = {"BOM and CRLF": "utf-8-sig", "UTF-16": "utf-16"}.get(form, "utf-8")
    (tmp_path / "in.json").write_text(text, encoding=encoding, newline="\r\n" if form == "BOM and CRLF" else None)
    memory = SimpleMemory()
    assert [memory.load(tmp_path / "in.json") for _ in range(2)] == [2, 0]
    assert [(message.type, message.text) for message in memory.history("c")] == [
        ("human", "I keep bees"),
        ("ai", "Olé"),
    ]
    assert name == "sharegpt" or memory.sessions()[0].updated_at.year == 2023


def load(memory, value, **ids):
    return memory.load(io.StringIO(json.dumps(value)), **ids)


@pytest.mark.parametrize("together", [False, True])
def test_conversations_that_number_their_messages_alike_lose_none(together):
    chats = [
        {"messages": [{"id": 1, "role": "user", "content": text}, {"id": 2, "role": "assistant", "content": "Okay"}]}
        for text in ("One", "Two")
    ]
    memory = SimpleMemory()
    for file in 2 * ([chats] if together else chats):
        load(memory, file, session_id="s")
    assert texts(memory.history("s")) == ["One", "Okay", "Two", "Okay"]


def test_a_conversations_own_time_dates_its_messages():
    memory = SimpleMemory()
    load(
        memory,
        {"created_at": "2023-03-01T20:00-08:00", "messages": [{"role": "user", "content": "Hi"}]},
        session_id="s",
    )
    assert memory.browse(session_id="s")[0].at.isoformat() == "2023-03-01T20:00:00-08:00"


def test_a_streamed_history_is_read():
    memory = SimpleMemory()
    load(memory, messages_to_dict([HumanMessage("Hi"), AIMessageChunk("Hello")]), session_id="s")
    assert [(message.type, message.text) for message in memory.history("s")] == [("human", "Hi"), ("ai", "Hello")]


def test_what_an_export_cannot_give_is_named_and_costs_only_itself(caplog):
    marked = 'See \ue200entity\ue202["city","Porto",0]\ue201.\ue200cite\ue202turn0search4\ue201'
    chat = chatgpt("c", ("user", "Where?"), ("critic", "Secret"), ("assistant", marked))
    memory = SimpleMemory()
    assert load(memory, [{"id": "x", "title": "Lost"}, {"id": "y", "mapping": None}, chat]) == 2
    assert texts(memory.history("c")) == ["Where?", "See Porto."]
    assert (
        len(caplog.records) == 2
        and "2 in all" in caplog.text
        and "critic" in caplog.text
        and "Secret" not in caplog.text
    )


@pytest.mark.parametrize("form", ["folder", "zip", "open zip"])
def test_a_large_export_comes_in_parts(form, tmp_path):
    files = {f"export/Conversations-00{n}.json": [chatgpt(f"c{n}", ("user", "Hi"))] for n in range(2)}
    files["export/user.json"] = {"email": "a@example.com"}
    (tmp_path / "export").mkdir()
    with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in files.items():
            archive.writestr(name, json.dumps(value).encode("utf-8-sig"))
            (tmp_path / name).write_text(json.dumps(value))
    given = tmp_path / ("export" if form == "folder" else "export.zip")
    assert SimpleMemory().load(io.BytesIO(given.read_bytes()) if form == "open zip" else given) == 2


def test_a_zip_that_unpacks_too_large_or_has_a_bad_part_imports_nothing(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.json", json.dumps(SHAREGPT))
        archive.writestr("b.json", " " * 2000 + "{")
    memory = SimpleMemory()
    with pytest.raises(InvalidInputError, match=r"b\.json, line 1"):
        memory.load(tmp_path / "export.zip")
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InvalidInputError, match="unpacks to over 1,000 bytes"):
        memory.load(tmp_path / "export.zip")
    assert memory.sessions() == []
