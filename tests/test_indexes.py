"""Chroma and pgvector find what exact search finds, and recover from the log."""

import shutil
import signal

import pytest
from helpers import INTRODUCTION, WordHash, age_out, chroma_server, excerpts, exchange, run_python

from conversational import MemoryRecallError, VectorMemory

QUERIES = ["Where do I live?", "gardening", "office equipment trouble", "order 5017"]
HOME = "Where do I live?"


def fill(memory):
    exchange(memory, INTRODUCTION, user_id="u")
    age_out(memory, "t", user_id="u")
    memory.add([f"Order {5000 + n} holds {n % 7} boxes." for n in range(150)], session_id="t", user_id="u")
    exchange(memory, "I live in Rome.", session_id="stranger")
    memory.flush()


def hits(memory):
    return [
        [(hit.excerpt, round(hit.cosine, 2)) for hit in memory.search(query, user_id="u", limit=2)] for query in QUERIES
    ]


@pytest.fixture(scope="module")
def exact():
    with VectorMemory() as memory:
        fill(memory)
        return hits(memory)


@pytest.mark.parametrize("index", ["exact", "chroma", "url", "client", "pgvector"])
def test_every_backend_and_index_gives_the_same_hits(location, index, exact, request, caplog):
    if index == ("chroma" if "://" in location else "pgvector"):
        with pytest.raises(ValueError, match=index):
            VectorMemory(location, index=index)
        return
    if index == "client":
        import chromadb

        index = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))
    with VectorMemory(location, index=request.getfixturevalue("chroma_url") if index == "url" else index) as memory:
        fill(memory)
        assert hits(memory) == exact
        memory.forget(session_id="s")
        assert INTRODUCTION not in excerpts(memory.search(HOME, user_id="u", min_similarity=0))
    assert not caplog.records


def test_chroma_holds_vectors_and_no_text_and_lets_them_go(db, chroma_url):
    import chromadb

    client = chromadb.HttpClient(chroma_url, settings=chromadb.Settings(anonymized_telemetry=False))
    before = {collection.name for collection in client.list_collections()}
    with VectorMemory(db, embedder=WordHash(), index=client) as memory:
        exchange(memory, "Secret", session_id="ann@example.com")
        memory.flush()
        [collection] = [found for found in client.list_collections() if found.name not in before]
        held = collection.get()
        assert len(held["ids"]) == 2 and "Secret" not in str(held) and "ann@" not in str(held)
        memory.forget(session_id="ann@example.com")
        assert collection.count() == 0


def test_two_in_process_memories_with_chroma_share_nothing():
    with (
        VectorMemory(embedder=WordHash(), index="chroma") as first,
        VectorMemory(embedder=WordHash(), index="chroma") as second,
    ):
        exchange(first, "The first cat")
        exchange(second, "The second cat")
        assert [excerpts(memory.search("cat", session_id="s"))[0] for memory in (first, second)] == [
            "The first cat",
            "The second cat",
        ]


def test_a_deleted_chroma_folder_is_rebuilt_from_the_log(db):
    embedder = WordHash()
    with VectorMemory(db, embedder=embedder, index="chroma") as memory:
        exchange(memory, "The cat sleeps")
    shutil.rmtree(f"{db}.chroma")
    with VectorMemory(db, embedder=embedder, index="chroma") as memory:
        recall = memory.recall("cat", session_id="s", short_term_messages=0)
        assert recall.relevant[0].cosine > 0.5 and not recall.errors
    assert embedder.texts.count("The cat sleeps") == 1


def test_a_second_process_leaves_an_embedded_chroma_alone_and_misses_nothing(db):
    script = """
        from helpers import WordHash
        import logging
        logging.basicConfig(stream=sys.stdout)
        with VectorMemory(sys.argv[1], embedder=WordHash(), index="chroma") as memory:
            assert memory.search("cat", session_id="s")[0].cosine > 0.5
            memory.undo("s")
            memory.add(["The dog barks"], session_id="s")
    """
    with VectorMemory(db, embedder=WordHash(), index="chroma") as memory:
        exchange(memory, "The cat sleeps")
        assert memory.search("cat", session_id="s")
        assert "searches exactly" in run_python(script, db)
        [hit] = memory.search("dog", session_id="s", min_similarity=0)
        assert hit.excerpt == "The dog barks" and hit.cosine > 0.5


def test_a_chroma_server_that_freezes_dies_and_returns_empty(db, tmp_path, monkeypatch):
    def recall(**options):
        found = memory.recall("cat", session_id="s", short_term_messages=0, **options)
        assert found.relevant[0].excerpt == "The cat sleeps" and found.relevant[0].cosine > 0.5
        return found.errors

    monkeypatch.setattr("conversational.indexes.chroma._REST_SECONDS", 0)
    with chroma_server(tmp_path / "first") as (url, process):
        memory = VectorMemory(db, embedder=WordHash(), index=url)
        exchange(memory, "The cat sleeps")
        assert not recall()
        process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr("conversational.indexes.chroma.CALL_SECONDS", 0.3)
            assert "Chroma" in recall()[0]
    exchange(memory, "Stored during the outage")
    with pytest.raises(MemoryRecallError):
        recall(fail_on_recall_error=True)
    with chroma_server(tmp_path / "second", int(url.rpartition(":")[2])), memory:
        assert not recall()
        assert memory.search("outage", session_id="s")[0].cosine > 0.4
