"""Odd messages, damaged rows, poolers, and locations as hosts hand them out."""

import io
import json
import os
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import PureWindowsPath

import pytest
from helpers import ROOT, WordHash, age_out, ask, exchange, python, react, run_python, seen, texts
from langchain_core.messages import AIMessage, HumanMessage

from conversational import InvalidInputError, SimpleMemory, StorageError, VectorMemory, load_options, with_memory
from conversational.backends.sqlite_file import file_uri


def test_no_turn_is_lost_behind_a_pooler(pooled_postgres):
    with VectorMemory(
        f"{pooled_postgres}?pgbouncer=true&schema=public", embedder=WordHash(), index="pgvector"
    ) as memory:
        chat = with_memory(react()[1], memory)
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda n: chat.invoke(ask(f"Turn {n}", n % 8, user_id=n % 4)), range(100)))
        assert [result["memory_report"]["errors"] for result in results] == [[]] * 100
        assert sum(session.messages for session in memory.sessions()) == 200


def test_a_urls_schema_is_used_and_its_mistakes_are_named(postgres):
    with SimpleMemory(f"{postgres}?schema=Tenant_1") as own, SimpleMemory(postgres) as public:
        exchange(own, "Hello")
        assert (own.count("s"), public.count("s")) == (2, 0)
    with pytest.raises(InvalidInputError, match="no setting 'sslmod'"):
        SimpleMemory(f"{postgres}?sslmod=require")
    with pytest.raises(StorageError, match="SSL"):
        SimpleMemory(f"{postgres}?sslmode=require")


def test_a_connection_string_never_becomes_a_files_name(postgres, tmp_path, monkeypatch):
    from psycopg.conninfo import make_conninfo

    monkeypatch.chdir(tmp_path)
    with SimpleMemory(make_conninfo(postgres)) as memory:
        exchange(memory, "Hello")
        assert "PostgreSQL" in repr(memory) and "hunter2" not in repr(memory)
    for address in ("Server=db;Password=hunter2", "me:hunter2@db/memory", "jdbc:postgresql://db?password=hunter2"):
        with pytest.raises(InvalidInputError) as raised:
            SimpleMemory(address)
        assert "hunter2" not in str(raised.value)
    assert list(tmp_path.iterdir()) == []


def test_a_windows_share_has_no_host_in_its_uri():
    assert file_uri(PureWindowsPath(r"\\server\share\a b.db")) == "file:////server/share/a%20b.db"
    assert file_uri(PureWindowsPath(r"C:\data\m?.db")) == "file:///C:/data/m%3F.db"


@pytest.mark.parametrize("suffix", ["", "-shm", "-wal"])
def test_reading_its_own_database_as_a_file_drops_no_lock(db, suffix):
    with SimpleMemory(db) as memory:
        exchange(memory, "One")
        for read in (memory.load, load_options):
            with pytest.raises(InvalidInputError, match="database"):
                read(f"{db}{suffix}")
        # Were this process's locks gone, another would take itself for the last one, and remove the journal.
        subprocess.run(python("SimpleMemory(sys.argv[1]).close()", db), check=True)
        assert os.path.exists(f"{db}-wal")


def test_a_reply_that_fails_langchains_own_checks_comes_back(location):
    reply = AIMessage("Okay.")
    reply.usage_metadata = {"input_tokens": 1}
    with SimpleMemory(location) as memory:
        report = with_memory(lambda state: reply, memory).invoke(ask("Hello"))["memory_report"]
        assert report["stored"] and memory.history("s")[1].usage_metadata == {"input_tokens": 1}
        memory.dump(file := io.StringIO())
        assert SimpleMemory().load(io.StringIO(file.getvalue())) == 2


def test_metadata_that_is_nested_too_deeply_is_refused():
    nested = json.loads("[" * 600 + "]" * 600)
    with pytest.raises(InvalidInputError, match="500 levels"):
        SimpleMemory().add([AIMessage("Okay.", response_metadata={"deep": nested})], session_id="s")


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        (json.dumps(["Damaged", None, '{"response_metadata":{"a":' + "[" * 985 + "]" * 985 + "}}"]), ["Damaged"]),
        (json.dumps(["Damaged", None, "{not json"]), ["Damaged"]),
        ("not json", []),
        (b"\xff\xfe", []),
    ],
    ids=range(4),
)
def test_a_damaged_row_is_reported_and_costs_only_itself(db, body, kept, caplog):
    with SimpleMemory(db) as memory:
        exchange(memory, "My code is 7741", "Damaged")
        exchange(memory, "Hello")
    with sqlite3.connect(db) as file:
        file.execute("UPDATE slots SET body = ? WHERE body LIKE '%Damaged%'", (body,))
    model, agent = react()
    with VectorMemory(db, embedder=None) as memory:
        assert texts(memory.history("s")) == ["My code is 7741", *kept, "Hello", "Okay."]
        assert with_memory(agent, memory, fail_on_recall_error=True).invoke(ask("Code?"))["memory_report"]["stored"]
        assert "7741" in seen(model) and "cannot be read" in caplog.text and "Damaged" not in caplog.text
        assert memory.dump(io.StringIO()) == 5 + len(kept) and memory.forget(session_id="s") == 6


def test_the_migration_erases_a_pin_that_outlived_its_session(db):
    shutil.copy(ROOT / "tests/fixtures/format-1.db", db)
    with sqlite3.connect(db) as file:
        slot = file.execute("""INSERT INTO slots VALUES (NULL, '["k","Stray"]')""").lastrowid
        file.execute("INSERT INTO pins VALUES (?, 'gone', NULL)", (slot,))
    file.close()
    with SimpleMemory(db) as memory:
        assert memory.pins(session_id="gone") == {} and memory.pins(user_id="alice")
    assert b"Stray" not in db.read_bytes()


@pytest.mark.parametrize(("version", "folder_mode"), [(1, 0o700), (1, 0o500), (2, 0o500)])
def test_a_read_only_file_is_read_as_it_is(version, folder_mode):
    script = """
        import os, shutil, tempfile
        warm = VectorMemory(embedder=None)
        warm.add(["Import everything first"], session_id="s")
        warm.recall("first", session_id="s", profile=True)
        data = open(sys.argv[1], "rb").read()
        if os.geteuid() == 0:  # Nothing is read-only to root.
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as folder:
            with open(os.open(f"{folder}/m.db", os.O_CREAT | os.O_WRONLY, 0o400), "wb") as file:
                file.write(data)
            os.chmod(folder, int(sys.argv[2]))
            print(VectorMemory(f"{folder}/m.db", embedder=None).search("name", user_id="alice")[0].excerpt)
    """
    assert "Alice" in run_python(script, ROOT / f"tests/fixtures/format-{version}.db", folder_mode)


def test_the_halves_of_a_surrogate_pair_stay_two_characters(location):
    halves = "\ud83d" + "\ude00"
    given = [
        HumanMessage(f"{halves} 😀"),
        AIMessage([{"type": "text", "text": halves}], additional_kwargs={"a": [halves]}),
    ]
    with SimpleMemory(location) as memory:
        memory.add(given, session_id="s")
        memory.dump(file := io.StringIO())
        (copy := SimpleMemory()).load(io.StringIO(file.getvalue()))
        assert memory.history("s") == copy.history("s") == given


def test_an_embedded_chroma_leaves_the_users_own_client_alone():
    script = """
        import chromadb
        from helpers import WordHash
        memory = VectorMemory(embedder=WordHash(), index="chroma")
        memory.add(["The cat sleeps"], session_id="s")
        print(len(memory.search("cat", session_id="s")), chromadb.Client().count_collections())
    """
    assert run_python(script, env=os.environ | {"ANONYMIZED_TELEMETRY": "False"}) == "1 0\n"


def test_no_call_asks_a_chroma_server_for_over_300_records(chroma_url, db, monkeypatch):
    from chromadb.api.models.Collection import Collection

    def capped(method):
        def call(self, **given):
            assert max(given.get("limit", 0), given.get("n_results", 0), len(given.get("ids", ()))) <= 300
            return method(self, **given)

        return call

    for name in ("get", "query", "upsert"):
        monkeypatch.setattr(Collection, name, capped(getattr(Collection, name)))
    for _ in range(2):
        with VectorMemory(db, embedder=WordHash(), index=chroma_url) as memory:
            memory.add([{"role": "assistant", "content": f"m{n}", "id": str(n)} for n in range(700)], session_id="s")
            age_out(memory)
            assert memory.flush()
            recall = memory.recall("m650", session_id="s", long_term_messages=60)
            assert (recall.relevant[0].excerpt, recall.errors) == ("m650", [])
