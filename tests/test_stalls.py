"""Slow, limited and faulty embedders, and work that must not grow with a memory. No test here is timed."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from helpers import WordHash, age_out, ask, excerpts, exchange, react, run_python

from conversational import SimpleMemory, VectorMemory, with_memory
from conversational.backends.sqlite import SQLiteBackend
from conversational.memory import search
from conversational.memory.embedding import deriver

READS = ("read", "sessions", "ends", "fetch", "find", "newest", "derived")


class TooManyRequests(Exception):
    def __init__(self, seconds):
        self.response = SimpleNamespace(status_code=429, headers={"retry-after": str(seconds)})


def opened(embedder, **settings):
    memory = VectorMemory(embedder=embedder, related_cosine=0.3, **settings)
    memory.add([("assistant", "Warm")], session_id="s")
    assert memory.flush()
    return memory


def test_a_huge_message_is_embedded_in_slices_that_others_get_between():
    embedder, batches, begun, added = WordHash(), [], threading.Event(), threading.Event()
    memory = opened(embedder)
    embedder.before = lambda texts: (batches.append(texts), begun.set(), added.wait(30))
    memory.add([("assistant", " ".join(f"word{number}" for number in range(100_000)))], session_id="s", user_id="u")
    assert begun.wait(30)
    exchange(memory, "A short one", session_id="t", user_id="v")
    added.set()
    assert memory.flush() and len(batches[0]) < 20 and "A short one" in batches[1]
    assert memory.search("word99999", user_id="u")[0].cosine is not None


def test_recalls_wait_for_a_stalled_embedder_side_by_side_and_say_so(monkeypatch):
    monkeypatch.setattr(deriver, "CLOSE_SECONDS", 0.1)
    monkeypatch.setattr(search, "RECALL_WAIT_SECONDS", 0.05)
    embedder, release, together = WordHash(), threading.Event(), threading.Barrier(5)
    memory, wait_for = opened(embedder), deriver.Deriver.wait_for
    # All five must be waiting at one time, which they could not if any held the session's lock.
    monkeypatch.setattr(
        deriver.Deriver, "wait_for", lambda *given, **more: (together.wait(30), wait_for(*given, **more))
    )
    ended = []
    embedder.before = lambda texts: "code?" in texts or ended.append(release.wait(120))
    exchange(memory, "My code is 7741")
    age_out(memory)
    with ThreadPoolExecutor(5) as pool:
        recalls = list(pool.map(lambda _: memory.recall("code?", session_id="s", fail_on_recall_error=True), range(5)))
    assert all("7741" in recall.relevant[0].excerpt and "keyword alone" in recall.errors[0] for recall in recalls)
    memory.close()
    assert not ended  # So `close` has not waited for the embedder either.
    release.set()


@pytest.mark.parametrize("failures", [0, 1, 8])
def test_a_rate_limit_costs_only_the_refused_requests(failures):
    def limited(texts):
        requests.append(texts)
        if len(requests) <= failures:
            raise TooManyRequests(0)

    embedder, requests = WordHash(), []
    memory = opened(embedder)
    embedder.before = limited
    memory.add([("assistant", f"Message {number}") for number in range(2000)], session_id="s")
    assert memory.flush() and len(requests) == 8 + failures


def test_new_turns_neither_cancel_a_back_off_nor_wait_for_it():
    def limited(texts):
        if not texts[0].endswith("?"):
            requests.append(texts)
            raise TooManyRequests(300)

    embedder, requests = WordHash(), []
    chat = with_memory(react()[1], opened(embedder), short_term_messages=0)
    embedder.before = limited
    exchange(chat.memory, "One")
    assert chat.memory.flush() is False
    errors = [chat.invoke(ask(f"Turn {number}?"))["memory_report"]["errors"] for number in range(5)]
    assert len(requests) == 1 and all("rate limit" in error and "KEY" not in error for [error] in errors)


def test_a_servers_limit_on_inputs_is_found_once_and_a_missing_index_is_0(openai_server, db):
    openai_server.most_inputs, openai_server.omits_zero = 100, True
    with VectorMemory(db, embedder="openai") as memory:
        memory.add([("assistant", f"m{number}") for number in range(1500)], session_id="s")
        assert memory.flush() and memory.reindex() == 1500
        hit = memory.search("m700", session_id="s")[0]
        assert (hit.excerpt, hit.cosine) == ("m700", pytest.approx(1))
    assert sum(len(body["input"]) > 100 for body in openai_server.bodies("/embeddings")) <= 3


def test_a_429_over_the_wire_holds_no_turn(openai_server):
    openai_server.status = 429
    [error] = VectorMemory(embedder="openai").recall("Hello", session_id="s").errors
    assert "rate limit" in error and "KEY" not in error and len(openai_server.requests) == 1


@pytest.mark.parametrize("faulty_call", range(1, 7))
def test_one_vector_of_the_wrong_size_fails_no_turn(faulty_call, db):
    class Faulty(WordHash):
        calls = 0

        def embed_documents(self, texts):
            self.calls += 1
            return [vector[: 7 if self.calls == faulty_call else None] for vector in super().embed_documents(texts)]

    for embedder in (Faulty(), WordHash()):
        with VectorMemory(db, embedder=embedder) as memory:
            chat = with_memory(react()[1], memory)
            assert all(chat.invoke(ask(f"The cat sleeps {n}"))["memory_report"]["stored"] for n in range(4))
            embedder.calls = faulty_call  # If it has not come yet, the fault would be in the search's own query.
            assert memory.search("The cat sleeps", session_id="s")[0].cosine > 0.7


def test_exiting_while_a_long_message_is_embedded_is_clean(db):
    script = """
        import time
        memory = VectorMemory(sys.argv[1])
        memory.add(["Warm"], session_id="s")
        memory.flush()
        memory.add([" ".join(f"word{n}" for n in range(200_000))], session_id="s")
        time.sleep(0.5)
    """
    assert run_python(script, db) == "" and SimpleMemory(db).count("s") == 2


def is_calibration(texts):
    return any("cello" in text or "quick brown fox" in text for text in texts)


@pytest.mark.parametrize("has_vectors", [False, True])
def test_no_turn_waits_for_good_when_calibration_stalls(db, monkeypatch, has_vectors):
    monkeypatch.setattr(search, "RECALL_WAIT_SECONDS", 0.05)
    with VectorMemory(db, embedder=WordHash() if has_vectors else None, related_cosine=0.3) as memory:
        exchange(memory, "My code is 7741")
        age_out(memory)
    embedder, release = WordHash(), threading.Event()
    embedder.before = lambda texts: is_calibration(texts) and release.wait(60)
    with VectorMemory(db, embedder=embedder) as memory, ThreadPoolExecutor(1) as pool:
        try:
            for _ in range(2):
                assert "7741" in pool.submit(memory.recall, "code?", session_id="s").result(20).relevant[0].excerpt
        finally:
            release.set()


def test_no_cosine_is_judged_before_the_embedder_is_calibrated(monkeypatch):
    monkeypatch.setattr(search, "SEARCH_WAIT_SECONDS", 0.05)
    embedder, begun, release = WordHash(), threading.Event(), threading.Event()
    embedder.before = lambda texts: any("cello" in text for text in texts) and (begun.set(), release.wait(60))
    with VectorMemory(embedder=embedder) as memory:
        try:
            exchange(memory, "My code is 7741")
            assert begun.wait(30)
            assert memory.search("code", session_id="s")[0].cosine is None
        finally:
            release.set()
        assert memory.flush() and memory.search("code", session_id="s")[0].cosine is not None


def test_a_recall_that_raises_leaves_no_thread_in_the_embedder_at_exit():
    script = """
        import contextlib, time
        from helpers import WordHash
        embedder = WordHash()
        memory = VectorMemory(embedder=embedder)
        memory.add(["Hello"], session_id="s", user_id="u")
        memory.flush()
        embedder.before = lambda texts: (time.sleep(0.5), print("finished", flush=True))
        with contextlib.suppress(Exception):
            memory.recall("Hello?", session_id="s", user_id="v")
    """
    assert run_python(script) == "finished\n"


def test_examples_are_embedded_only_for_a_profile_and_once_though_one_is_refused(db):
    def refuse(texts):
        if len(embedder.texts) > 300 and not refused:
            refused.append(texts[-1])
        if set(refused) & set(texts):
            raise ValueError

    embedder, refused = WordHash(), []
    with VectorMemory(db, embedder=embedder) as memory:
        for number in range(45):
            memory.add([f"I own {number} goats."], session_id=number, user_id="u")
            memory.recall("Goats?", session_id=number, user_id="u")
        assert memory.flush() and len(embedder.texts) < 200
        embedder.before = refuse
        for _ in range(2):
            memory.recall("Goats?", session_id="new", user_id="u", profile=True)
            assert memory.flush()
    with VectorMemory(db, embedder=embedder) as memory:
        memory.recall("Goats?", session_id="new", user_id="u", profile=True)
        assert memory.flush()
    assert refused and 2000 < len(embedder.texts) < 2800


@pytest.mark.parametrize("failing", [{1, 3}, {1, 2}, {1, 3, 4}])
def test_passing_errors_do_not_shrink_the_batches_for_good(failing):
    def flaky(texts):
        requests.append(texts)
        if len(requests) in failing:
            raise ConnectionError

    embedder, requests = WordHash(), []
    memory = opened(embedder)
    embedder.before = flaky
    memory.add([("assistant", "One"), ("assistant", "Two")], session_id="s")
    assert memory.flush() or memory.flush()
    requests[:], failing = [], ()
    memory.add([("assistant", f"Message {number}") for number in range(1000)], session_id="s")
    assert memory.flush() and len(requests) < 10


@pytest.fixture
def rows_read(monkeypatch):
    """Counts the records and the sessions that SQLite hands over."""
    counts = Counter()
    for name, size in [(name, len) for name in READS] + [("changes", lambda result: len(result[1]))]:

        def counting(*given, method=getattr(SQLiteBackend, name), size=size, **more):  # noqa: B008
            counts["rows"] += size(result := method(*given, **more))
            return result

        monkeypatch.setattr(SQLiteBackend, name, counting)
    return counts


@pytest.mark.parametrize("kind", [SimpleMemory, VectorMemory])
@pytest.mark.parametrize("before", ["nothing", "undo", "forget", "another user"])
def test_a_warm_turn_reads_only_what_has_changed(db, rows_read, kind, before):
    memory = kind(db, cache_mb=1, **({"embedder": None} if kind is VectorMemory else {}))
    for number in range(60):
        memory.add([f"Text {number} {line} " * 30 for line in range(30)], session_id=number % 30, user_id="u")
    memory.flush()  # Or the background's reads of this backlog would be counted too.
    chat = with_memory(react()[1], memory)
    turn_id = chat.invoke(ask("Text", 0, user_id="u"))["memory_report"]["turn_id"]
    chat.invoke(ask("Text", 0, user_id="u"))
    actions = {
        "undo": lambda: memory.undo(0),
        "forget": lambda: memory.forget(session_id=0, turn_id=turn_id),
        "another user": lambda: chat.invoke(ask("Hello", "theirs", user_id="v")),
    }
    actions.get(before, lambda: None)()
    rows_read.clear()
    report = chat.invoke(ask("Text", 0, user_id="u"))["memory_report"]
    assert report["history"] and rows_read["rows"] < 100


def test_a_cold_turn_derives_nothing_and_reads_little_text(db, rows_read):
    with VectorMemory(db, embedder=WordHash(), related_cosine=0.3) as memory:
        said = [(("user", "assistant")[n % 2], f"Goat number {n} is called G{n}. It likes hay.") for n in range(2500)]
        memory.add(said, session_id="s", user_id="u")
        memory.flush()
    embedder = WordHash()
    with VectorMemory(db, embedder=embedder, related_cosine=0.3) as memory:
        rows_read.clear()
        assert "G2100" in memory.recall("G2100", session_id="s", user_id="u").relevant[0].excerpt
        assert rows_read["rows"] - 2500 < 100 and len(embedder.texts) <= 2


@pytest.mark.parametrize("scope", [{"session_id": 7}, {"user_id": "u"}])
def test_a_page_and_a_one_message_forget_read_only_what_they_need(db, rows_read, scope):
    with SimpleMemory(db) as memory:
        for number in range(20):
            memory.add([f"Text {line}" for line in range(100)], session_id=number, user_id="u", at=1e9 + number)
        rows_read.clear()
        [*_, last] = memory.browse(**scope, limit=10, offset=5)
        assert last.excerpt == "Text 85" and memory.forget(session_id=last.session_id, message_id=last.message.id) == 1
        assert len(memory.history(7, limit=3)) == 3 and rows_read["rows"] < 60


def test_loading_under_a_limit_reads_each_session_once(db, rows_read, tmp_path):
    source = SimpleMemory()
    for number in range(300):
        exchange(source, f"Text {number}", session_id=number % 100, user_id="u")
    source.dump(tmp_path / "in.jsonl")
    with VectorMemory(db, embedder=None, max_messages=4) as memory:
        assert memory.load(tmp_path / "in.jsonl") == 400 and rows_read["rows"] < 1000
        assert excerpts(memory.search("299", user_id="u"))[0] == "Text 299"
