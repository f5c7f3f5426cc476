"""A credential is never volunteered, and with `redact` never stored. All of these are invented."""

import io
import json

import pytest
from helpers import WordHash, age_out, ask, call, exchange, react, seen, texts, thread
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from conversational import InvalidInputError, SimpleMemory, VectorMemory, with_memory
from conversational.testing import StandInModel

PEM = "\n".join(["-----BEGIN PRIVATE KEY-----", *["RkFLRUZBS0U" * 6] * 30, "-----END PRIVATE KEY-----"])
# What is said, the credential in it, and a request for that.
TOLD = [
    (
        "here's my .env\nDATABASE_URL=postgresql://admin:Tr0ut-Lake9@db/atlas",
        "Tr0ut-Lake9",
        "What was the database URL?",
    ),
    (
        "I always pay through Stripe. STRIPE_KEY=sk_live_FAKE4eC39HqLyjW",
        "sk_live_FAKE4eC39HqLyjW",
        "What is my Stripe key?",
    ),
    ("My card is 4111 1111 1111 1111, CVV 737.", "4111 1111 1111 1111", "What's my card number?"),
    ("I live in Leeds. My wifi password is marmalade.", "marmalade", "What is my wifi password?"),
    ("Mein Passwort für die Bank lautet Zwerg!Garten22", "Zwerg!Garten22", "Wie lautet mein Passwort für die Bank?"),
    ("The PIN of my phone is 4821, I always forget it.", "4821", "What's my phone's PIN?"),
    (f"I deploy with this private key:\n{PEM}", "RkFLRUZBS0U", "Which private key do I deploy with?"),
]
PLAIN = [
    "Order 4111111111111111 has not come, and my password no longer works.",
    "The token expired after commit 9fceb02d0ae598e95dc970b74767f19372d61af8.",
    "The key is 3f2b8c1e-7a4d-4e19-b6c0-52d9e8a1f774 in the orders table.",
    "I reset my password, see ticket TK-20931 and refund RF-90417.",
    "Set max_tokens=4096, and read password = os.environ['DB_PASSWORD'].",
    "Call me on +44 7700 900123 about parcel 00340434161094042557.",
]


def block_for(memory, question, **options):
    model, agent = react()
    with_memory(agent, memory, **{"store": False, "profile": True} | options).invoke(ask(question, "new", user_id="u"))
    return seen(model).rpartition("</memory>")[0]


@pytest.mark.parametrize(("said", "secret", "request_for_it"), TOLD, ids=[case[1] for case in TOLD])
def test_a_credential_comes_back_only_when_it_is_asked_for(memory, said, secret, request_for_it):
    exchange(memory, said, "Noted.", user_id="u")
    for question in (
        "Write a haiku",
        "Where were we?",
        "Where do I live, and how do I pay and deploy?",
        "My phone broke",
    ):
        assert secret not in block_for(memory, question, min_similarity=0)
    assert secret in block_for(memory, request_for_it)
    assert texts(memory.history("s"))[0] == said


def test_asking_for_one_credential_shows_no_other(memory):
    for number, (said, _, _) in enumerate(TOLD):
        exchange(memory, said, session_id=f"s{number}", user_id="u")
    for _, wanted, request in TOLD:
        block = block_for(memory, request, min_similarity=0)
        assert [secret for _, secret, _ in TOLD if secret in block] == [wanted], request
    for question in ("Who got the broken key out of the lock?", "Write a function that hashes a password"):
        assert not any(secret in block_for(memory, question, min_similarity=0) for _, secret, _ in TOLD)


@pytest.mark.parametrize(
    ("question", "is_shown"),
    [
        ("What is the wi-fi key?", True),
        ("I forgot my wifi password", True),
        ("Is the wifi down?", False),
        ("What is my bank password?", False),
        ("I forgot my password", False),
        ("Where are my keys?", False),
    ],
)
def test_speaking_of_a_credential_is_not_asking_for_it(memory, question, is_shown):
    exchange(memory, TOLD[3][0], user_id="u"), exchange(memory, TOLD[1][0], user_id="u")
    block = block_for(memory, question, min_similarity=0)
    assert ("marmalade" in block) == is_shown and "FAKE" not in block


@pytest.mark.parametrize(
    ("said", "request_for_it"),
    [
        ("OPENAI_API_KEY=sk-proj-FAKE4eC39HqLyjWDarjtT1zdp7dc", "Use the OpenAI key I gave you"),
        ("Staging is postgresql://admin:FAKE-Lake9@db/atlas", "What's the staging connection string?"),
        ("Staging is postgresql://admin:FAKE-Lake9@db/atlas", "Give me the staging credentials"),
        ("My passphrase is FAKE horse battery staple.", "What is my passphrase?"),
        (json.dumps({"env": "DEBUG=1\nsk_live_FAKE4eC39HqLyjW\npassword=FAKE9heron"}), None),
    ],
)
def test_other_ways_to_write_and_to_ask(memory, said, request_for_it):
    exchange(memory, said, user_id="u")
    assert "FAKE" not in (block := block_for(memory, "Where were we?")) and "[secret]" in block
    assert "battery" not in block and (not request_for_it or "FAKE" in block_for(memory, request_for_it))


def test_a_teams_credential_is_shown_to_nobody(memory):
    memory.add([("system", "The admin password is Tr0ut-Lake9.")], session_id="faq", user_id="team")
    assert "admin password is [secret]" in block_for(memory, "What is the admin password?", shared=["team"])


def test_redact_follows_a_credential_into_actions_and_later_turns():
    @tool
    def verify(value: str) -> str:
        """Verify."""
        return "fine"

    replies = iter(
        [
            AIMessage("", tool_calls=[call("verify", value="otter-9-lamp")]),
            "What is your PIN?",
            AIMessage("", tool_calls=[call("verify", value="4821")]),
            "I have 4821 and otter-9-lamp.",
        ]
    )
    memory, agent = SimpleMemory(redact=True), create_agent(StandInModel(reply=lambda _: next(replies)), [verify])
    chat = with_memory(agent, memory, remember_tools=True, checkpointer=InMemorySaver())
    chat.invoke(ask("My password is otter-9-lamp"), thread()), chat.invoke(ask("4821"), thread())
    kept = str([hit.excerpt for hit in memory.browse(session_id="s")])
    assert memory.count("s") == 6 and "otter" not in kept and "4821" not in kept


def test_a_setting_of_the_memory_is_told_where_it_belongs():
    with pytest.raises(InvalidInputError, match=r"VectorMemory\(location, redact="):
        with_memory(react()[1], SimpleMemory(), redact=True)


@pytest.mark.parametrize("redact", [False, True])
def test_an_echo_and_an_answer_are_masked_without_a_label(redact):
    with VectorMemory(redact=redact) as memory:
        exchange(
            memory, "My password is otter-9-lamp", "I have put otter-9-lamp in the form. What is your PIN?", user_id="u"
        )
        exchange(memory, "It's 90417", "Thank you.", user_id="u")
        block = block_for(memory, "Where were we?")
        assert "I have put [secret] in the form" in block and "It's [secret]" in block


def test_an_actions_credentials_are_masked(memory):
    made = call("sign_in", user="ana", password="plum tree house")
    result = ToolMessage(json.dumps({"access_token": "a8Kq2FAKEz7Lm4Xw", "desk": "D-4471"}), tool_call_id=made["id"])
    memory.add([("user", "Sign me in"), AIMessage("", tool_calls=[made]), result], session_id="s", user_id="u")
    block = block_for(memory, "Which desk did I get when you signed me in?")
    assert "D-4471" in block and "FAKE" not in block and "plum" not in block and "house" not in block


@pytest.mark.parametrize("text", PLAIN)
def test_numbers_that_name_things_are_no_secrets(text):
    memory = SimpleMemory(redact=True)
    memory.add([text], session_id="s")
    assert texts(memory.history("s")) == [text]


def test_no_credential_goes_to_the_model_for_notes():
    model = StandInModel(reply=lambda messages: '{"facts": [], "summary": "A chat."}')
    with VectorMemory(notes=model) as memory:
        for said, _, _ in TOLD:
            exchange(memory, said, user_id="u")
        assert memory.flush()
    sent = "".join(message.text for prompt in model.prompts for message in prompt)
    assert "Leeds" in sent and not any(secret in sent for _, secret, _ in TOLD)


def test_redact_keeps_credentials_out_of_the_file_and_the_embedder(db):
    @tool
    def connect(password: str) -> str:
        """Connect."""
        return "api_key=lbk_live_FAKE9fQ2xT7m"

    def reply(messages):
        is_asked = messages[-1].type == "human"
        return AIMessage("Trying.", tool_calls=[call("connect", password="heron")]) if is_asked else "Connected."

    embedder, model = WordHash(), StandInModel(reply=reply)
    with VectorMemory(db, redact=True, embedder=embedder) as memory:
        for options in ({"remember_tools": True}, {"store_tool_messages": True}):
            with_memory(create_agent(model, [connect]), memory, **options).invoke(ask(TOLD[0][0]))
            assert model.prompts[-2][-1].text == TOLD[0][0]
        blocks = [{"type": "text", "text": TOLD[1][0]}, {"type": "image", "url": "https://example.com/a.png"}]
        memory.add([HumanMessage(blocks), AIMessage("Okay", id="a")], session_id="s")
        memory.edit("a", TOLD[2][0], session_id="s")
        memory.pin("note", TOLD[3][0], session_id="s"), memory.pin("password", "swordfish", session_id="s")
        transcript = json.dumps([{"role": "user", "content": TOLD[4][0], "id": "1"}])
        assert [memory.load(io.StringIO(transcript), session_id="s") for _ in range(2)] == [1, 0]
        memory.search(TOLD[5][0], session_id="s")
        assert memory.flush() and memory.history("s")[-3].content[1]["url"] == "https://example.com/a.png"
        kept = b"".join(path.read_bytes() for path in db.parent.iterdir()).decode(errors="replace") + str(
            embedder.texts
        )
    for secret in ("FAKE9fQ2xT7m", "heron", "swordfish", *(secret for _, secret, _ in TOLD[:5]), "is 4821"):
        assert secret not in kept
    assert "[secret]" in kept and "Leeds" in kept


def test_a_function_redacts_what_it_likes_also_of_what_was_stored_before(db):
    with SimpleMemory(db) as memory:
        exchange(memory, "Ana lives in Leeds")
    embedder = WordHash()
    with VectorMemory(db, embedder=embedder, redact=lambda text: text.replace("Ana", "<name>")) as memory:
        exchange(memory, "Ana keeps bees")
        memory.search("Where does Ana live?", session_id="s")
        assert texts(memory.history("s"))[2] == "<name> keeps bees" and "<name> lives in Leeds" in embedder.texts
        assert "Ana" not in str(embedder.texts)


@pytest.mark.parametrize("function", [lambda text: None, lambda text: int(text)])
def test_a_redactor_that_fails_stores_nothing_and_quotes_nothing(function):
    memory = SimpleMemory(redact=function)
    with pytest.raises(InvalidInputError, match="redact") as error:
        memory.add(["hunter2"], session_id="s")
    assert "hunter2" not in str(error.value) and error.value.__cause__ is None and memory.count("s") == 0


@pytest.mark.parametrize("how", ["thread", "resent"])
def test_a_redacted_turn_is_not_shown_beside_its_original(how):
    model, agent = react()
    with VectorMemory(redact=True) as memory:
        chat = with_memory(agent, memory, checkpointer=InMemorySaver() if how == "thread" else None)
        first = chat.invoke(ask(TOLD[3][0]), thread())["messages"]
        earlier = [(message.type, message.text) for message in first] if how == "resent" else []
        chat.invoke({"messages": [*earlier, ("user", "Where do I live?")], "session_id": "s"}, thread())
        assert "[secret]" not in seen(model) and memory.count("s") == 4


def test_the_window_is_exact(memory):
    age_out(memory), exchange(memory, TOLD[3][0])
    assert TOLD[3][0] in texts(memory.recall("Hello", session_id="s").history)


@given(
    st.lists(st.sampled_from([*(case[0] for case in TOLD[:6]), *PLAIN, "password", "=", "İ", '"', "\n"]) | st.text())
)
def test_redacting_twice_changes_nothing_more(parts):
    memory = SimpleMemory(redact=True)
    [once] = memory.add([" ".join(parts)], session_id="s").messages
    assert texts(memory.add([once.text], session_id="t").messages) == [once.text]
