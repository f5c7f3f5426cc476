"""Kills, crowds, forks, bad files and bad servers."""

import random
import shutil
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpers import ROOT, WordHash, age_out, ask, excerpts, exchange, free_port, python, react, run_python, texts

from conversational import MemoryRecallError, MemoryStoreError, SimpleMemory, StorageError, VectorMemory, with_memory


def assert_whole_turns(history):
    assert [f"re {text}" for text in texts(history[::2])] == texts(history[1::2])


def test_no_acknowledged_turn_is_lost_to_sigkill(db):
    # One parent forks each victim, which saves fifty interpreter starts.
    acknowledged = run_python(
        """
        import itertools, os, random, signal, time
        from helpers import WordHash
        VectorMemory(embedder=WordHash())
        for round in range(50):
            ready, signal_ready = os.pipe()
            if (child := os.fork()) == 0:
                memory = VectorMemory(sys.argv[1], embedder=WordHash())
                for n in itertools.count():
                    memory.add([("user", f"{round}-{n}"), ("assistant", f"re {round}-{n}")], session_id="s")
                    os.write(1, f"{round}-{n} ".encode())
                    os.write(signal_ready, b".")
            os.read(ready, 1)
            time.sleep(random.Random(round).uniform(0, 0.05))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        """,
        db,
    ).split()
    with VectorMemory(db, embedder=WordHash()) as memory:
        history = memory.history("s")
        assert len(acknowledged) >= 50 and set(acknowledged) <= set(texts(history))
        assert_whole_turns(history)
        assert memory.count("s") == len(history)
        assert memory.search(history[-1].text, session_id="s")[0].cosine is not None


def test_four_processes_of_eight_threads_start_together_and_lose_nothing(location):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from helpers import WordHash
        print(flush=True)
        sys.stdin.read()
        index = "pgvector" if "://" in sys.argv[1] else "exact"
        with VectorMemory(sys.argv[1], embedder=WordHash(), index=index) as memory:
            def work(worker):
                for n in range(8):
                    text = f"{sys.argv[2]}-{worker}-{n}"
                    # On a busy machine it may go without the newest vectors, which is no failure.
                    memory.recall(text, session_id="s", fail_on_recall_error=True)
                    memory.add([("user", text), ("assistant", f"re {text}")], session_id="s")
            list(ThreadPoolExecutor(8).map(work, range(8)))
    """
    workers = [
        subprocess.Popen(python(script, location, n), stdin=subprocess.PIPE, stdout=subprocess.PIPE) for n in range(4)
    ]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(170) for worker in workers] == [0] * 4
    with SimpleMemory(location) as memory:
        assert len(set(texts(memory.history("s")))) == memory.count("s") == 4 * 8 * 8 * 2
        assert_whole_turns(memory.history("s"))


def test_a_cache_follows_another_process(location):
    with VectorMemory(location, embedder=WordHash()) as memory:
        exchange(memory, "The old code is 1111", user_id="u")
        age_out(memory, user_id="u")
        assert "1111" in str(memory.recall("code", session_id="s", user_id="u"))
        script = """
            with SimpleMemory(sys.argv[1]) as memory:
                turn = memory.add(["placeholder"], session_id="s", user_id="u")
                memory.forget(session_id="s", before=sys.argv[2])
                memory.add([("user", "The new code is 2222"), ("assistant", "Okay.")], session_id="t", user_id="u")
                memory.pin("k", "pinned", user_id="u")
        """
        run_python(script, location, memory.search("bus", user_id="u")[0].at.isoformat())
        recall = str(memory.recall("code", session_id="s", user_id="u"))
        assert "2222" in recall and "pinned" in recall and "1111" not in recall


def test_workers_forked_after_opening_work_and_exit_without_closing(location):
    script = """
        import os
        memory = VectorMemory(sys.argv[1])
        memory.add(["My dog is called Rex."], session_id="s")
        assert memory.search("dog", session_id="s")
        memory.add(["A long text to embed. " * 200], session_id="other")
        for n in range(2):
            if os.fork() == 0:
                memory.add([f"Worker {n} owns a parrot."], session_id="s")
                # The other worker's message may arrive meanwhile, without its vector, and change the order.
                hits = memory.search("Who has a bird?", session_id="s")
                assert [hit.cosine > 0.3 for hit in hits if f"Worker {n}" in hit.excerpt] == [True]
                sys.exit()
        assert [os.wait()[1] for _ in range(2)] == [0, 0]
        memory.add([f"Text number {n}. " * 9000 for n in range(100)], session_id="unfinished")
    """
    run_python(script, location)
    with SimpleMemory(location) as memory:
        assert (memory.count("s"), memory.count("unfinished")) == (3, 100)


def test_forgetting_leaves_no_byte_in_any_file(db):
    """Interleaved sessions of mixed sizes make SQLite move rows between pages, which leaves copies behind."""
    chance = random.Random(1)
    with VectorMemory(db, embedder=WordHash(), index="chroma") as memory, SimpleMemory(db) as other:
        for _ in range(500):
            session = chance.randrange(20)
            memory.add(
                [
                    {
                        "role": "user",
                        "name": f"MARK{session:02}X",
                        "content": f"MARK{session:02}X " * chance.choice([1, 3, 10, 30, 600]),
                    }
                    for _ in range(3)
                ],
                session_id=session,
            )
            memory.pin(f"MARK{session:02}X", f"MARK{session:02}X " * chance.randrange(1, 50), session_id=session)
        memory.flush()
        for session in range(20):
            kept = other.history(19)
            memory.forget(session_id=session)
            # Chroma fills `length.bin` from memory that it has not cleared, as docs/storage.md says.
            files = [path for path in db.parent.rglob("*") if path.is_file() and path.name != "length.bin"]
            # In a child, because closing a file here would drop SQLite's locks on it.
            assert subprocess.run(["grep", "-q", f"MARK{session:02}X", *files]).returncode == 1
            assert other.history(19) == (kept if session < 19 else [])
        assert {oct(path.stat().st_mode)[-2:] for path in db.parent.iterdir()} == {"00"}


def test_erased_space_is_used_again(db):
    with SimpleMemory(db, max_messages=4) as memory:
        for _ in range(200):
            exchange(memory, "x" * 20_000)
    assert db.stat().st_size < 300_000


def test_forgetting_while_embedding_brings_nothing_back(location):
    embedder, started, release = WordHash(), threading.Event(), threading.Event()
    with VectorMemory(location, embedder=embedder) as memory:
        embedder.before = lambda texts: started.set() or release.wait(30)
        exchange(memory, "The secret")
        assert started.wait(30)
        assert memory.forget(session_id="s") == 2
        release.set()
        assert memory.flush() and memory.search("secret", session_id="s", min_similarity=0) == []
    with VectorMemory(location, embedder=embedder) as memory:
        assert memory.search("secret", session_id="s", min_similarity=0) == memory.sessions() == []


def test_a_full_disk_costs_only_the_turn_that_did_not_fit(db):
    script = """
        import resource, signal
        from helpers import ask, react
        from conversational import with_memory
        chat = with_memory(react()[1], SimpleMemory(sys.argv[1]))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, -1))
        assert chat.invoke(ask("Fits"))["memory_report"]["stored"]
        report = chat.invoke(ask("x" * 900_000))["memory_report"]
        assert not report["stored"] and "disk" in report["errors"][0]
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert chat.invoke(ask("Fits again"))["memory_report"]["stored"]
    """
    run_python(script, db)
    assert texts(SimpleMemory(db).history("s"))[::2] == ["Fits", "Fits again"]


def test_a_locked_file_fails_in_bounded_time(db, monkeypatch):
    monkeypatch.setattr("conversational.backends.sqlite_file.BUSY_SECONDS", 0.2)
    memory, agent = SimpleMemory(db), react()[1]
    exchange(memory, "Earlier")
    with closing(sqlite3.connect(db, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        report = with_memory(agent, memory).invoke(ask("Hello"))["memory_report"]
        assert len(report["history"]) == 2 and "lock" in report["errors"][0]
        with pytest.raises(MemoryStoreError):
            with_memory(agent, memory, fail_on_store_error=True).invoke(ask("Hello"))
        other.execute("ROLLBACK")
        other.execute("BEGIN")
        other.execute("SELECT * FROM slots").fetchone()
        with pytest.raises(StorageError, match="repeat the call"):
            memory.forget(session_id="s")
    assert memory.forget(session_id="s") == 0


def test_a_read_only_file_and_an_unwritable_folder():
    script = """
        import os, pathlib, tempfile, pytest
        from helpers import ask, exchange, react
        from conversational import StorageError, with_memory
        with_memory(react()[1], SimpleMemory()).batch([ask("Import everything first")] * 2, {"max_concurrency": 1})
        if os.geteuid() == 0:  # Nothing is read-only to root.
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "m.db")
            with SimpleMemory(path) as memory:
                exchange(memory, "Earlier")
            path.chmod(0o400)
            report = with_memory(react()[1], SimpleMemory(path)).invoke(ask("Hello"))["memory_report"]
            assert len(report["history"]) == 2 and "read-only" in report["errors"][0], report
            os.chmod(folder, 0o500)
            with pytest.raises(StorageError, match="writable"):
                SimpleMemory(path.with_name("new.db"))
            print("refused")
    """
    assert run_python(script) == "refused\n"


@pytest.mark.parametrize("kind", ["text", "one byte", "another database", "newer format", "folder", "under a file"])
def test_a_path_that_is_not_ours_is_refused_untouched(db, kind):
    if kind == "newer format":
        SimpleMemory(db).close()
    if kind in ("another database", "newer format"):
        with closing(sqlite3.connect(db)) as other:
            other.execute("PRAGMA user_version = 99" if kind == "newer format" else "CREATE TABLE theirs (x)")
    else:
        db.write_text("x" if kind == "one byte" else "My notes. " * 100)
    before = db.read_bytes()
    with pytest.raises(StorageError, match="Upgrade" if kind == "newer format" else "path|Name a file"):
        VectorMemory({"folder": db.parent, "under a file": db / "m.db"}.get(kind, db))
    assert (db.read_bytes(), list(db.parent.iterdir())) == (before, [db])


def test_a_corrupt_file_follows_the_options(db):
    with SimpleMemory(db) as memory:
        age_out(memory)
    data = db.read_bytes()
    db.write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))
    memory, agent = SimpleMemory(db), react()[1]
    result = with_memory(agent, memory).invoke(ask("Hello"))
    assert result["messages"][-1].text == "Re: Hello"
    assert ["corrupt" in error for error in result["memory_report"]["errors"]] == [True, True]
    with pytest.raises(MemoryRecallError, match="corrupt"):
        with_memory(agent, memory, fail_on_recall_error=True).invoke(ask("Hello"))


@pytest.mark.parametrize("suffix", ["db", "jsonl", "sql"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_released_format_opens_whole(version, suffix, db, request):
    source, location = ROOT / f"tests/fixtures/format-{version}.{suffix}", db
    if source.suffix == ".db":
        shutil.copy(source, db)
    elif source.suffix == ".sql":
        import psycopg

        with psycopg.connect(location := request.getfixturevalue("postgres")) as connection:
            connection.execute(source.read_text(encoding="utf-8"))
    with VectorMemory(location) as memory:
        if source.suffix == ".jsonl":
            memory.load(source)
        assert "Alice" in excerpts(memory.search("What's my name?", user_id="alice"))[0]
        memory.dump(db.with_name("now.jsonl"))
        now, then = (
            path.read_bytes().splitlines()[1:] for path in (db.with_name("now.jsonl"), source.with_suffix(".jsonl"))
        )
        if version == 2:  # Its notes have gained fields.
            now, then = ([line for line in lines if b'"kind": "notes"' not in line] for lines in (now, then))
        assert now == then
        if version > 1:
            old, new = (note for note in memory.notes(user_id="bea", replaced=True) if note.kind == "fact")
            assert ("Leeds" in old.text, old.replaced_by, new.sources[0].session_id) == (True, new.id, "south")
            assert new.text in memory.recall("Where is home?", session_id="new", user_id="bea", profile=True).text
            memory.forget(session_id="north")
            # A call of format 2 read the known notes too, so what it wrote goes with them.
            assert [note.text for note in memory.notes(user_id="bea") if note.kind == "fact"] == [new.text][
                : version - 2
            ]
        assert "500" not in str(memory.search("budget", session_id="forked"))
        exchange(memory, "Still writable", session_id="forked")


def test_postgres_recovers_from_a_restart_an_outage_and_a_freeze(postgres, postgres_server, monkeypatch):
    monkeypatch.setattr("conversational.backends.postgres_pool.CONNECT_SECONDS", 2)
    with VectorMemory(postgres, embedder=WordHash(), index="pgvector") as memory:
        chat = with_memory(react()[1], memory)

        def stored():
            result = chat.invoke(ask("Hello"))
            assert result["messages"][-1].text == "Re: Hello" and "hunter2" not in str(result) + repr(chat)
            return result["memory_report"]["stored"]

        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(lambda _: stored(), range(6)))
        postgres_server.stop()
        postgres_server.start()
        assert stored()
        postgres_server.stop()
        try:
            assert not stored()
        finally:
            postgres_server.start()
        assert stored()
        with monkeypatch.context() as patch, postgres_server.frozen():
            patch.setattr("conversational.backends.postgres_pool.ANSWER_SECONDS", 1)
            assert not stored()
        assert stored() and memory.count("s") == 18


def test_postgres_errors_name_the_cause_and_no_password(postgres):
    import psycopg

    wrong = {
        postgres.replace("hunter2secret", "hunter2wrong"): "login",
        postgres + "missing": "does not exist",
        f"postgresql://tester:hunter2secret@127.0.0.1:{free_port()}/x": "down",
        postgres.replace("hunter2secret", "hunter2%zz"): "percent-encoded",
    }
    SimpleMemory(postgres).close()
    with psycopg.connect(postgres) as connection:
        connection.execute("UPDATE conversational_settings SET value = '99' WHERE key = 'format'")
    for url, hint in {**wrong, postgres: "Upgrade"}.items():
        with pytest.raises((StorageError, ValueError), match=hint) as raised:
            SimpleMemory(url)
        assert "hunter2" not in str(raised.value)
