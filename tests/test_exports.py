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
LIBRECHAT = [
    {
        "conversationId": "c",
        "title": "Bees",
        "messagesTree": [
            {
                "messageId": "1",
                "parentMessageId": "00000000-0000-0000-0000-000000000000",
                "isCreatedByUser": True,
                "text": "I keep bees",
                "createdAt": "2023-11-14T22:13:20Z",
                "children": [
                    {"messageId": "2", "parentMessageId": "1", "isCreatedByUser": False, "text": "A first try"},
                    {
                        "messageId": "3",
                        "parentMessageId": "1",
                        "isCreatedByUser": False,
                        "content": [{"type": "think", "think": "Hm"}, {"type": "text", "text": "Olé"}],
                    },
                ],
            }
        ],
    }
]


def event(name, parent, role, content, **more):
    place = {"uuid": name, "parentUuid": parent, "sessionId": "c", "timestamp": "2023-11-14T22:13:20Z"}
    return {"type": role, "message": {"role": role, "content": content}, **place, **more}


CLAUDE_CODE = [
    {"type": "summary", "summary": "Bees", "leafUuid": "4"},
    {"type": "file-history-snapshot", "messageId": "1", "snapshot": {}},
    event("0", None, "user", "Caveat: local commands follow.", isMeta=True),
    event("1", "0", "user", "<command-name>/clear</command-name>"),
    event("2", "1", "user", "<system-reminder>Be brief.</system-reminder>I keep bees"),
    event("3", "2", "assistant", [{"type": "thinking", "thinking": "Hm"}]),
    event("4", "3", "assistant", [{"type": "text", "text": "Olé"}]),
    {"type": "queue-operation", "sessionId": "c", "content": "queued"},
]


def activity(title, time, html=None):
    return {"header": "Gemini Apps", "title": title, "time": time} | (
        {"safeHtmlItem": [{"html": html}]} if html else {}
    )


GEMINI = [
    activity("Gave feedback: Good response", "2023-11-14T22:14:00Z"),
    activity("Prompted I keep bees", "2023-11-14T22:13:20Z", "<p>Ol<b>&eacute;</b></p><script>x</script>"),
]
SAMPLES = {
    "librechat": LIBRECHAT,
    "claude code": CLAUDE_CODE,
    "gemini": GEMINI,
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
    assert [(message.type, message.text) for message in memory.history(memory.sessions()[0].session_id)] == [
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


@pytest.mark.parametrize("leaf", ["4", None])
def test_of_claudes_tree_only_the_last_branch_is_read(leaf):
    root, placeholder = (
        "00000000-0000-4000-8000-000000000000",
        "```\nThis block is not supported on your current device yet.\n```\n",
    )
    said = [
        ("1", root, "human", "My child is 14"),
        ("2", "1", "assistant", "A teenager"),
        ("3", root, "human", "My child is 4"),
        ("4", "3", "assistant", f"{placeholder}Small"),
    ]
    messages = [dict(zip(("uuid", "parent_message_uuid", "sender", "text"), each, strict=True)) for each in said]
    load(memory := SimpleMemory(), [{"uuid": "c", "current_leaf_message_uuid": leaf, "chat_messages": messages}])
    assert texts(memory.history("c")) == ["My child is 4", "Small"]


def test_chatgpts_links_keep_their_labels_and_what_is_not_to_be_remembered_is_not():
    linked = chatgpt("c", ("assistant", "Use \ue200url\ue202Inkscape\ue202https://example.com\ue201 for that."))
    load(memory := SimpleMemory(), [linked, chatgpt("d", ("user", "Private")) | {"is_do_not_remember": True}])
    assert texts(memory.history("c")) == ["Use Inkscape for that."] and len(memory.sessions()) == 1


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return data.getvalue()


def test_an_export_is_found_among_other_files_and_in_a_zip_within_its_zip():
    inner = zipped({"conversations.json": SAMPLES["chatgpt"], "user.json": {"email": "a@example.com"}})
    takeout = {"Takeout/My Activity/Gemini Apps/MyActivity.json": GEMINI, "Takeout/Chrome/History.json": {"a": 1}}
    for files in ({"Activity/Conversations__1.zip": inner, "profile.json": {"a": 1}}, {"part.zip": inner}, takeout):
        assert SimpleMemory().load(io.BytesIO(zipped(files))) == 2


def test_geminis_prompts_are_put_in_order_in_any_language():
    entries = [
        activity("Prompt : Et après ?", "2024-05-03T10:05:00Z", "<ul><li>a</li><li>b</li></ul>"),
        activity("Prompt : Salut", "2024-05-03T10:00:00Z", "<p>Bonjour</p>"),
    ]
    load(memory := SimpleMemory(), entries, user_id="u")
    assert load(memory, entries[:1], user_id="another who asked that day") == 2
    [session] = memory.sessions("u")
    assert texts(memory.history(session.session_id)) == ["Salut", "Bonjour", "Et après ?", "a\nb"]


def test_claude_codes_calls_become_actions(memory):
    def ran(name, parent, command, result, **more):
        call = {"type": "tool_use", "id": f"toolu_{name}", "name": "Bash", "input": {"command": command}}
        answer = {"type": "tool_result", "tool_use_id": call["id"], "content": result, **more}
        return [event(name, parent, "assistant", [call]), event(f"{name}r", name, "user", [answer])]

    lines = [
        event("1", None, "user", "Deploy to staging"),
        *ran("2", "1", "make deploy", "Released as v-7741"),
        event("3", "2r", "user", "Delete it all"),
        *ran("4", "3", "rm -r build", "The user doesn't want to proceed with this tool use.", is_error=True),
        event("5", "2r", "user", "Test it"),
        *ran("6", "5", "pytest", [{"type": "text", "text": "2 failed"}], is_error=True),
        event("7", None, "user", "A subagent's brief", isSidechain=True),
    ]
    assert [load(memory, lines, user_id="u") for _ in range(2)] == [4, 0]
    assert texts(memory.history("c")) == ["Deploy to staging", "Test it"]
    block = memory.recall("Which release did the deploy make?", session_id="new", user_id="u").text
    assert '(asked "Deploy to staging") "Bash(command: make deploy) → Released as v-7741"' in block
    assert "failed action" in memory.recall("Hello", session_id="c", user_id="u", remember_tools=True).text


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"conversations": [{"conversation": {"id": "g"}, "responses": [{"response": {"message": "Hi"}}]}]}),
        json.dumps([{"header": "YouTube", "title": "Watched a film", "time": "2024-05-03T10:00:00Z"}]),
        json.dumps([{"id": "d", "mapping": {"1": {"message": {"fragments": []}}}}]),
        json.dumps({"kind": "Pod", "spec": {}}),
        json.dumps({"messages": []}),
        json.dumps([CLAUDE[1]]),
        "[1, 2]",
        "<html></html>",
        "role,content\nuser,Hi",
    ],
)
def test_any_other_file_is_told_which_formats_are_read(text):
    with pytest.raises(InvalidInputError, match="LibreChat") as error:
        SimpleMemory().load(io.StringIO(text), session_id="s")
    assert "damaged" not in str(error.value) and "not valid" not in str(error.value)


def test_a_conversation_may_have_a_kind_of_its_own():
    assert load(SimpleMemory(), {"kind": "main", "messages": [{"role": "user", "content": "Hi"}]}, session_id="s") == 1


@pytest.mark.parametrize(
    "spelling",
    ["2024/05/03", "2024.05.03 10:00", "3 May 2024", "May 3, 2024 10:00 AM", "Fri, 03 May 2024 10:00:00 GMT"],
)
def test_a_date_is_read_however_it_is_spelt(spelling):
    message = {"role": "user", "content": "Hi"}
    for given in ({"created_at": spelling, "messages": [message]}, message | {"time": spelling}):
        load(memory := SimpleMemory(), given, session_id="s")
        assert str(memory.browse(session_id="s")[0].at.date()) == "2024-05-03"


def test_a_date_that_cannot_be_read_is_never_passed_over_in_silence(caplog):
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.raises(InvalidInputError, match="day or its month"):
        load(SimpleMemory(), {"created_at": "03/05/2024", "messages": messages}, session_id="s")
    assert load(SimpleMemory(), {"time": "morning", "messages": messages}, session_id="s") and "time" in caplog.text
