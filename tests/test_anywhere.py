"""The same memory outside a turn: previews, comparisons, a plain SDK loop and an MCP client."""

import asyncio
import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from helpers import INTRODUCTION, ROOT, age_out, ask, exchange, react
from langchain_core.messages import convert_to_openai_messages
from mcp import Client, StdioServerParameters
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseReasoningItem

from conversational import (
    InvalidInputError,
    Memory,
    Recall,
    SessionOwnerError,
    SimpleMemory,
    VectorMemory,
    compare,
    with_memory,
)

QUESTIONS = [
    {"question": "What's my name?", "needs": ["Alice"]},
    {"question": "Write a menu for Friday", "needs": [["shellfish", "prawns"]]},
    {"question": "Where do I live?", "needs": ["Narnia"], "stale": ["San Francisco"]},
]


@pytest.fixture
def lived(memory):
    exchange(memory, INTRODUCTION, session_id="old", user_id="u", at="2024-05-24")
    exchange(memory, "I am allergic to shellfish.", session_id="old", user_id="u", at="2024-05-25")
    age_out(memory, user_id="u")
    memory.pin("tone", "Be brief", user_id="u")
    return memory


def dumped(memory):
    memory.dump(file := io.StringIO())
    return file.getvalue()


@pytest.mark.parametrize("placement", ["exchange", "system", "inline"])
@pytest.mark.parametrize("session", ["s", "new"])
def test_a_preview_is_what_the_turn_then_gets(lived, placement, session):
    model, agent = react()
    chat, before = with_memory(agent, lived, profile=True, placement=placement), dumped(lived)
    recall = chat.recall("What's my name?", session_id=session, user_id="u")
    assert dumped(lived) == before and "Alice" in recall.text
    report = chat.invoke(ask("What's my name?", session, user_id="u"))["memory_report"]
    assert model.prompts[0][0].text.partition("</memory>")[0] + "</memory>" == recall.text
    assert report["tokens"] == recall.tokens
    assert placement == "inline" or recall.to_openai() == convert_to_openai_messages(model.prompts[0][:-1])


def test_a_preview_takes_overrides_claims_nothing_and_shows_no_other_users_session(lived):
    chat = with_memory(react()[1], lived, profile=True)
    assert not chat.recall("Hello", session_id="free", user_id="u", profile=False).profile
    assert (
        "in the profile" in chat.recall("Hello", session_id="free", user_id="u", explain="shellfish").dropped[0].reason
    )
    exchange(lived, "Mine", session_id="free", user_id="v")
    with pytest.raises(SessionOwnerError):
        chat.recall("Hello", session_id="free", user_id="u")
    with pytest.raises(InvalidInputError, match="profile"):
        chat.recall("Hello", session_id="s", profil=True)


def test_a_hosted_memory_is_previewed_and_compared():
    class Hosted(Memory):
        def __init__(self):
            pass

        def recall(self, query, *, session_id, user_id=None, **options):
            return Recall(pinned={"name": "Alice"})

    assert "Alice" in with_memory(react()[1], Hosted()).recall("Hi", session_id="s").text
    compared = compare(Hosted(), QUESTIONS[:2], {"hosted": {}}, user_id="u")
    assert compared.rows[0]["answerable"] == 0.5 and "shellfish" in repr(compared)
    assert Recall().text == "" and Recall().to_openai() == []


def test_a_view_has_all_that_the_model_gets(memory):
    exchange(memory, "Which locker is mine at the pool?", "Number 41.")
    exchange(memory, "About the pool locker: " + "it sticks a little, " * 12 + "so lift the door.")
    age_out(memory)
    recall = memory.recall("What is my pool locker?", session_id="s")
    quoted = [each.excerpt for hit in recall.relevant for each in (hit, hit.partner) if each]
    assert any(hit.partner for hit in recall.relevant) and max(map(len, quoted)) > 200
    assert all(text in str(recall) and text in recall._repr_html_() for text in quoted)
    listed = memory.browse(session_id="s")
    assert listed[0].message.id in str(listed) and "1.00" not in str(listed)


def test_compare_scores_each_setting_explains_each_miss_and_writes_nothing(lived):
    before, steps = dumped(lived), []
    settings = {"<nothing>": {"long_term_messages": 0}, "profile": {"profile": True}}
    compared = compare(lived, QUESTIONS, settings, user_id="u", progress=lambda *step: steps.append(step))
    nothing, profile = compared.rows
    assert list(profile) == ["setting", "answerable", "misled", "tokens", "ms"] and steps[-1] == (6, 6)
    assert (nothing["answerable"], nothing["misled"], profile["answerable"], profile["misled"]) == (0, 0, 2 / 3, 1 / 3)
    assert 0 < nothing["tokens"] < profile["tokens"] and dumped(lived) == before
    html = compared._repr_html_()
    assert "no stored message has these words" in html and "<nothing>" not in html and "http" not in html
    plot = ElementTree.fromstring(html[html.index("<svg") : html.index("</svg>") + 6])
    high, low = plot.findall("circle")
    assert float(high.get("cy")) < float(low.get("cy")) and float(high.get("cx")) > float(low.get("cx"))


@pytest.mark.parametrize(
    ("questions", "settings", "cause"),
    [
        ([], {"a": {}}, "questions"),
        ([{"question": "Hi", "needs": []}], {"a": {}}, "Question 1"),
        ([QUESTIONS[0], {"question": "Hi", "needs": [7]}], {"a": {}}, "Question 2"),
        ([{"question": "Hi", "needs": ["a"], "stales": ["b"]}], {"a": {}}, "stale"),
        (QUESTIONS, {"profile": True}, "settings"),
        (QUESTIONS, {"a": {"profil": True}}, "profile"),
    ],
)
def test_compare_names_what_is_wrong(questions, settings, cause):
    with pytest.raises(InvalidInputError, match=cause):
        compare(SimpleMemory(), questions, settings, user_id="u")


def test_add_takes_the_openai_sdks_messages():
    made = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    part = {"type": "output_text", "text": "Cold.", "annotations": []}
    memory = SimpleMemory()
    calling = ChatCompletionMessage(role="assistant", content=None, tool_calls=[made])
    memory.add(["Weather?", calling, {"role": "tool", "tool_call_id": "c1", "content": "-3"}], session_id="s")
    memory.add(
        ResponseOutputMessage(id="msg_1", role="assistant", status="completed", type="message", content=[part]),
        session_id="s",
    )
    replayed = memory.recall("Hi", session_id="s").to_openai()
    assert [message["content"] for message in replayed] == ["Weather?", "", "-3", "Cold."]
    assert json.loads(replayed[1]["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}


def test_add_takes_a_responses_whole_output():
    output = [ResponseReasoningItem(id="rs_1", type="reasoning", summary=[])]
    output += [ResponseFunctionToolCall(type="function_call", call_id=c, name="weather", arguments="{}") for c in "ab"]
    results = [{"type": "function_call_output", "call_id": name, "output": name.upper()} for name in "ab"]
    memory = SimpleMemory()
    memory.add([{"role": "user", "content": "Weather?"}, *output, *results, ("assistant", "Cold.")], session_id="s")
    replayed = memory.recall("Hi", session_id="s").to_openai()
    assert [message["content"] for message in replayed] == ["Weather?", "", "A", "B", "Cold."]
    assert len(replayed[1]["tool_calls"]) == 2


def test_natural_mistakes_are_warned_of(lived, caplog):
    compare(lived, QUESTIONS, {"defaults": {}}, user_id="U")
    lived.add(lived.recall("What's my name?", session_id="new", user_id="u").to_openai(), session_id="new", user_id="u")
    assert "has no sessions" in caplog.text and "Pass only new messages" in caplog.text


def test_the_plain_loop_remembers_between_runs_in_five_lines(openai_server, tmp_path):
    example = ROOT / "examples/plain_openai.py"
    for lines in (f"{INTRODUCTION}\n" + "Hello\n" * 4, "What's my name?\n"):
        subprocess.run([sys.executable, example], input=lines, text=True, cwd=tmp_path, check=True, capture_output=True)
    sent = openai_server.bodies("/chat/completions")[-1]["messages"]
    assert "Alice" in sent[0]["content"] and sent[-2]["content"].startswith("I was sent")
    assert {key for message in sent for key in message} == {"role", "content"}
    assert example.read_text().count("# memory") <= 5


@pytest.mark.parametrize("allow_forget", [False, True])
def test_an_mcp_client_and_a_wrapped_agent_share_one_file(db, allow_forget):
    command = ["-m", "conversational", "mcp", "--user", "u", "--memory", str(db), "--embedder", "none"]
    server = StdioServerParameters(command=sys.executable, args=command + ["--allow-forget"] * allow_forget)

    async def use(chat):
        async with Client(server) as client:

            async def said(tool, **arguments):
                return (await client.call_tool(tool, arguments)).content[0].text

            tools = (await client.list_tools()).tools
            assert [tool.name for tool in tools] == ["recall", "remember", "forget"][: 2 + allow_forget]
            assert {name for tool in tools for name in tool.input_schema["properties"]} == {"query", "text"}
            await chat.ainvoke(ask("I am allergic to shellfish.", user_id="u"))
            await chat.ainvoke(ask("I am allergic to quince.", "other", user_id="v"))
            block = await said("recall", query="Suggest dinner", user_id="v")
            assert block.startswith("<memory>") and "shellfish" in block and "quince" not in block
            await said("remember", text="My locker is ZQ41")
            assert "ZQ41" in chat.recall("Which locker is mine?", session_id="s", user_id="u").text
            assert (await client.call_tool("remember", {"text": " "})).is_error
            await said("forget", query="allergic")
            assert ("shellfish" in await said("recall", query="allergic")) != allow_forget

    with VectorMemory(db, embedder=None) as memory:
        asyncio.run(use(with_memory(react()[1], memory)))
        assert memory.count("other") == 2
