"""What is derived from a message is kept once, serves every process, and is erased as its text is."""

import shutil
import sqlite3
import zlib

import pytest
from helpers import ROOT, WordHash, excerpts, exchange, run_python
from hypothesis import given, settings
from hypothesis import strategies as st

from conversational import SimpleMemory, VectorMemory, VectorStorage
from conversational.embedders.local import LocalEmbedder
from examples.own_backend import JsonFileBackend


@pytest.fixture
def embedded(monkeypatch):
    """The texts that the default embedder is given."""
    texts, embed = [], LocalEmbedder._embed
    monkeypatch.setattr(
        LocalEmbedder, "_embed", lambda self, given, query: texts.extend(given) or embed(self, given, query)
    )
    return texts


@pytest.mark.parametrize(("version", "most_sentences"), [(1, 1), (2, 0)])
def test_an_earlier_formats_vectors_are_not_paid_for_again(db, embedded, version, most_sentences):
    shutil.copy(ROOT / f"tests/fixtures/format-{version}.db", db)
    with sqlite3.connect(db) as file:
        [(has_vectors,)] = file.execute("SELECT count(*) FROM vectors")
    file.close()
    for _ in range(2):
        with VectorMemory(db) as memory:
            hits = memory.search("Which city is home?", user_id="alice", min_similarity=0)
            hit = next(hit for hit in hits if hit.message.type == "human")
            assert "San Francisco" in hit.excerpt and hit.cosine > 0.2 and memory.flush()
    said = [text for text in embedded if not text.startswith("weather(")]  # No earlier release embedded a call.
    assert has_vectors and len([text for text in said if "San Francisco" in text]) <= most_sentences
    assert len(set(embedded)) == len(embedded) - 1  # Only the query comes twice.


@pytest.mark.parametrize("version", [1, 2])
def test_a_read_only_file_is_embedded_once(version):
    script = """
        import os, sqlite3, tempfile
        from helpers import WordHash
        def use(memory):
            hits = memory.search("name", user_id="alice", min_similarity=0)
            print(memory.flush(), hits[0].cosine is not None, sum("Alice" in text for text in embedder.texts))
        embedder = WordHash()
        with VectorMemory(embedder=embedder) as warm:
            warm.add(["Import everything first"], session_id="s", user_id="alice")
            warm.recall("first", session_id="s", user_id="alice")
        data = open(sys.argv[1], "rb").read()
        if os.geteuid() == 0:  # Nothing is read-only to root.
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as folder:
            with open(path := f"{folder}/m.db", "wb") as file:
                file.write(data)
            with sqlite3.connect(path) as file:
                file.executescript("DELETE FROM vectors; DELETE FROM settings")
            file.close()
            os.chmod(path, 0o400)
            with VectorMemory(path, embedder=embedder, cache_mb=0) as memory:
                use(memory), memory.search("other", user_id="nobody"), use(memory)
    """
    assert run_python(script, ROOT / f"tests/fixtures/format-{version}.db") == "True True 1\n" * 2


@pytest.mark.parametrize("erase", ["forget", "edit", "undo"])
@pytest.mark.parametrize("embedder", [WordHash(), None], ids=["vectors", "words"])
def test_no_hash_of_an_erased_word_stays_in_the_file(db, erase, embedder):
    def has_hash():
        data = b"".join(path.read_bytes() for path in db.parent.iterdir())
        return zlib.crc32(b"marzipan").to_bytes(4, "little") in data

    with VectorMemory(db, embedder=embedder) as memory:
        for number in range(60):
            exchange(memory, f"Text {number} " * number, session_id="other")
            if number == 30:
                secret = memory.add(["The word is marzipan"], session_id="s").messages[0]
            memory.flush()
        memory.forget(session_id="other", before=memory.browse(session_id="other", offset=20)[0].at)
        assert has_hash()
        if erase == "edit":
            memory.edit(secret.id, "The word is gone", session_id="s")
        else:
            memory.undo("s") if erase == "undo" else memory.forget(session_id="s")
        assert not has_hash()


def test_a_damaged_analysis_is_made_again(db):
    with VectorMemory(db, embedder=WordHash()) as memory:
        exchange(memory, "The cat sleeps")
    with sqlite3.connect(db) as file:
        file.execute("UPDATE slots SET body = zeroblob(length(body)) WHERE typeof(body) = 'blob'")
    with VectorMemory(db, embedder=WordHash()) as memory:
        assert memory.search("the cat sleeps", session_id="s")[0].cosine == pytest.approx(1)


def test_a_memory_with_no_embedder_leaves_the_vectors_alone(location):
    embedder = WordHash()
    for opened in (
        VectorMemory,
        SimpleMemory,
        lambda location, **_: VectorMemory(location, embedder=None),
        VectorMemory,
    ):
        with opened(location, **({"embedder": embedder} if opened is VectorMemory else {})) as memory:
            memory.add([{"role": "user", "content": "I keep bees.", "id": "1"}], session_id="old", user_id="u")
            assert "I keep bees." in str(memory.recall("Hi", session_id="s", user_id="u", profile=True))
    assert embedder.texts.count("I keep bees.") == 1


class KeepsVectors(JsonFileBackend, VectorStorage):
    def __init__(self, path):
        super().__init__(path)
        self.vectors, self.settings = {}, {}

    def read_vectors(self, space, seqs):
        return {seq: self.vectors[seq][1] for seq in seqs if self.vectors.get(seq, [None])[0] == space}

    def write_vectors(self, space, vectors):
        self.vectors |= {seq: (space, data) for seq, data in vectors.items()}

    def setting(self, key, default=None):
        return self.settings.get(key) if default is None else self.settings.setdefault(key, default)

    def set_setting(self, key, value):
        self.settings[key] = value


def test_a_users_own_vector_storage_keeps_them(tmp_path):
    backend, embedder = KeepsVectors(tmp_path / "log.json"), WordHash()
    for _ in range(2):
        with VectorMemory(backend, embedder=embedder) as memory:
            memory.add([{"role": "user", "content": "The cat sleeps", "id": "1"}], session_id="s")
            assert excerpts(memory.search("cat", session_id="s")) == ["The cat sleeps"]
    assert embedder.texts.count("The cat sleeps") == 1


@pytest.fixture(scope="module")
def stores(tmp_path_factory, postgres_server):
    folder = tmp_path_factory.mktemp("stores")
    places = [None, folder / "m.db", postgres_server.create_database(folder.name), JsonFileBackend(folder / "log.json")]
    memories = [SimpleMemory(place) for place in places]
    yield memories
    for memory in memories:
        memory.close()


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 6), st.booleans()), max_size=14),
    st.tuples(
        st.integers(0, 4),
        st.integers(0, 3),
        st.none() | st.integers(1, 7),
        st.none() | st.integers(1, 7),
        st.booleans(),
    ),
)
def test_a_page_is_the_same_in_every_store(stores, said, page):
    limit, offset, after, before, is_filtered = page
    kept = [
        (at, n) for n, (_, at, flag) in enumerate(said) if (after or 0) <= at < (before or 9) and flag >= is_filtered
    ]
    expected = [f"Text {n}" for _, n in sorted(kept, reverse=True)][offset : offset + limit]
    for memory in stores:
        memory.forget(user_id="u")
        for number, (session, at, flag) in enumerate(said):
            memory.add([f"Text {number}"], session_id=session, user_id="u", at=at, metadata={"flag": flag})
        filters = {"after": after, "before": before, "where": {"flag": True} if is_filtered else None}
        assert excerpts(memory.browse(user_id="u", limit=limit, offset=offset, **filters)) == expected
