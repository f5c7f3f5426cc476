"""The command line, run as a user runs it."""

import json
import os
import subprocess
import sys

import pytest
from helpers import INTRODUCTION, exchange, run_python

from conversational import SimpleMemory, __version__


@pytest.fixture
def cli(tmp_path):
    def cli(*arguments, status=0, input=""):
        env = os.environ | {"XDG_DATA_HOME": str(tmp_path / "data")}
        command = [sys.executable, "-m", "conversational", *map(str, arguments)]
        done = subprocess.run(command, input=input, capture_output=True, text=True, env=env, cwd=tmp_path, timeout=120)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stderr if status else done.stdout

    return cli


def test_the_demo_names_alice_only_with_long_term_recall(cli):
    with_recall, without = cli("demo"), cli("demo", "--long-term-messages", 0)
    assert "stand-in" in with_recall.splitlines()[0] and "foggy" in with_recall
    assert "Alice" in with_recall.splitlines()[-1] and "(keywords)" in with_recall
    dinner, weather, city, _ = with_recall.partition("new session")[2].split("Alice: ")[1:]
    assert "foggy" in weather.strip().splitlines()[-1]
    assert "peanuts" in dinner and "Portland" in city.strip().splitlines()[-1]
    assert "Alice" not in without.splitlines()[-1]


def test_the_demo_uses_a_real_model_when_given_one(cli, openai_server):
    assert "stand-in" not in cli("demo", "--model", "tiny")
    last = openai_server.bodies("/chat/completions")[-1]
    assert last["tools"][0]["function"]["name"] == "get_weather" and INTRODUCTION in last["messages"][0]["content"]


def test_chat_streams_and_remembers_between_runs(cli, openai_server):
    command = ["chat", "--session", "s", "--model", "tiny", "--base-url", openai_server.url]
    assert cli(*command, input="Hello\n\n") == "I was sent 1 messages.\n"
    assert cli(*command, input="Again\n/exit\n") == "I was sent 3 messages.\n"
    assert all(body["stream"] for body in openai_server.bodies("/chat/completions"))
    openai_server.status = 401
    assert "sk-secret" not in cli(*command, input="Hello\n", status=1)


def test_a_missing_key_gets_a_one_line_fix(cli, tmp_path):
    [line] = cli("chat", "--session", "s", "--model", "tiny", status=2).splitlines()
    assert "export OPENAI_API_KEY" in line and not list(tmp_path.iterdir())


def test_import_look_export_and_forget(cli, db, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps([{"role": "user", "content": INTRODUCTION, "at": "2024-05-24"}]))
    where = ["--memory", db]
    assert cli("import", "in.json", "--session", "s", "--user", "u", *where) == "1 message imported.\n"
    assert json.loads(cli("sessions", "--json", *where)) == [
        {"session_id": "s", "user_id": "u", "messages": 1, "updated_at": "2024-05-24T00:00:00+00:00"}
    ]
    assert json.loads(cli("show", "--session", "s", "--json", *where))[0]["content"] == INTRODUCTION
    assert json.loads(cli("search", "my name", "--user", "u", "--json", *where))[0]["excerpt"] == INTRODUCTION
    assert json.loads(cli("reindex", "--json", *where)) == {"reindexed": 1}
    assert "imported" in cli("import", "/dev/stdin", "--memory", "copy.db", input=cli("export", *where))
    assert "Nothing matches" in cli("export", "in.json", "--user", "typo", *where, status=1)
    assert "Erase 1 message in 1 session" in cli("forget", "--user", "u", *where, input="n\n", status=1)
    assert cli("forget", "--user", "u", "--yes", *where) == "1 message forgotten.\n"
    assert (SimpleMemory(db).count("s"), SimpleMemory(tmp_path / "copy.db").count("s")) == (0, 1)


@pytest.mark.parametrize(
    "command",
    [
        ["sessions"],
        ["show", "s"],
        ["search", "x", "--session", "s"],
        ["export"],
        ["forget", "--session", "s"],
        ["reindex"],
    ],
)
def test_reading_never_creates_a_database(cli, tmp_path, command):
    assert "no memory at" in cli(*command, status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        ["search", "x"],
        ["forget"],
        ["forget", "--session", ""],
        ["forget", "--session", "s", "--before", "soon"],
        ["import", "missing.json"],
        ["reindex", "--embedder", "lcoal"],
    ],
)
def test_a_mistake_is_one_line(cli, command):
    assert len(cli(*command, status=2).splitlines()) == 1


def test_stored_text_cannot_reach_the_terminal_as_escapes_or_markup(cli, db):
    hostile = "hello [bold red]x[/] \x1b]0;title\x07 \x9b31m \u202e \ud83d"
    exchange(SimpleMemory(db), hostile, session_id=hostile[:-1])
    for command in (["sessions"], ["show", hostile[:-1]], ["search", "hello", "--session", hostile[:-1]], ["export"]):
        printed = cli(*command, "--memory", db, "--embedder", "none")
        assert "[bold red]x[/]" in printed and not any(character in printed for character in "\x1b\x07\x9b\u202e")


def test_the_version_is_the_packages(cli):
    assert cli("--version") == f"{__version__}\n"


def test_help_and_import_load_nothing_heavy():
    script = """
        heavy = {"langgraph", "chromadb", "openai", "onnxruntime", "tiktoken", "numpy", "psycopg"}
        from conversational.cli.app import app
        app(["--help"], standalone_mode=False)
        assert not heavy & sys.modules.keys()
        import threading
        from conversational import with_memory
        print(heavy & sys.modules.keys(), threading.active_count())
    """
    assert run_python(script).endswith("{'langgraph'} 1\n")


def test_profile_prints_what_is_known_and_chat_uses_it(cli, db, openai_server):
    with SimpleMemory(db) as memory:
        exchange(memory, "I'm allergic to \x1b[31mwalnuts. What is the capital of Peru?", user_id="u", at="2024-05-24")
    printed = cli("profile", "--user", "u", "--memory", db)
    assert "2024-05-24" in printed and "walnuts" in printed and "\x1b" not in printed and "Peru" not in printed
    assert json.loads(cli("profile", "--session", "s", "--memory", db, "--json"))[0]["session_id"] == "s"
    assert "no such user" in cli("profile", "--user", "v", "--memory", db, status=1)
    assert "--user" in cli("profile", "--memory", db, status=2)
    for session, flags in (("one", ["--no-profile"]), ("two", [])):
        cli("chat", "--session", session, "--user", "u", "--model", "tiny", "--memory", db, *flags, input="Hi\n")
        assert ("walnuts" in str(openai_server.bodies("/chat/completions")[-1])) == (not flags)


def test_notes_are_counted_first_and_then_shown_in_the_profile(cli, db, openai_server, tmp_path):
    files = [tmp_path / "one.json", tmp_path / "two.json"]
    for file, text in zip(files, ("We're in!! 27 Cotswold Road", "Thanks"), strict=True):
        file.write_text(json.dumps([{"role": "user", "content": text, "at": "2024-05-24"}]))
    assert "2" in cli("import", *files, "--session", "s", "--user", "u", "--memory", db, "--embedder", "none")
    fact = {"text": "Lives at 27 Cotswold Road", "sources": [1], "changes": []}
    openai_server.reply = json.dumps({"facts": [fact], "summary": "The user moved in."})

    common = ["--user", "u", "--memory", db, "--embedder", "none"]
    cli("notes", "--model", "tiny", *common, input="n\n", status=1)
    assert not openai_server.requests
    assert "1 call" in cli("notes", "--model", "tiny", "--yes", *common)
    assert fact["text"] in cli("profile", *common)

    cli("chat", "--session", "new", "--model", "tiny", "--notes", "scribe", *common, input="I keep bees.\n")
    _, asked, noted = openai_server.bodies("/chat/completions")
    assert fact["text"] in str(asked) and noted["model"] == "scribe" and "bees" in str(noted)


def test_a_customers_request_is_answered_with_the_ids_that_show_gives(cli, db):
    with SimpleMemory(db) as memory:
        wrong, gone = (
            exchange(memory, text, session_id=text[:5], user_id="u").messages[0].id for text in ("Leeds", "Secret")
        )
        exchange(memory, "Another's", session_id="x", user_id="v")
    whose = ["--user", "u", "--memory", db]
    cli("edit", wrong, "I live in Ghent", *whose, "--embedder", "none"), cli("pin", "plan", "Gold", *whose)
    shown = cli("show", *whose)
    assert all(text in shown for text in (wrong, gone, "Ghent", "Gold")) and "Another" not in shown
    assert wrong in cli("search", "Ghent", *whose, "--embedder", "none")
    assert cli("forget", "--message", gone, "--yes", *whose, "--embedder", "none") == "1 message forgotten.\n"
    assert "no such message" in cli("forget", "--message", gone, "--yes", *whose, "--embedder", "none", status=1)
    assert "one id" in cli("forget", "--message", wrong, "--message", gone, "--yes", *whose, status=2)
    assert "has passed" in cli("pin", "old", "x", "--until", "2020-01-01", *whose, status=2)
    assert "no such message" in cli("edit", wrong, "x", "--user", "v", "--memory", db, "--embedder", "none", status=1)
    assert cli("unpin", "plan", *whose) == "Unpinned.\n" and "no such pin" in cli("unpin", "plan", *whose, status=1)
    with SimpleMemory(db) as memory:
        assert "Secret" not in str(memory.browse(user_id="u")) and memory.pins(user_id="u") == {}


def test_chat_has_commands(cli, db, openai_server):
    lines = [
        "/help",
        "My code is ZQ41",
        "I keep bees",
        "/memory",
        "/forget",
        "/forgte",
        "/forget my password",
        "/forget zq41",
        "/exit",
        "Never sent",
    ]
    printed = cli("chat", "--session", "s", "--model", "tiny", "--memory", db, input="\n".join(lines))
    assert "/forget WORDS" in printed and "ZQ41" in printed and printed.count("2 messages forgotten.") == 2
    assert "no such command" in printed and "No stored message has" in printed
    assert len(openai_server.bodies("/chat/completions")) == 2 and SimpleMemory(db).count("s") == 0


def test_importing_again_for_a_user_says_that_the_owner_has_changed(cli, db, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps([{"role": "user", "content": "Hi"}]))
    command = ["import", "in.json", "--session", "s", "--memory", db, "--embedder", "none"]
    assert "owner" not in cli(*command) and "1 session that had no owner now has one: u." in cli(
        *command, "--user", "u"
    )
