"""What every backend must do, as tests."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding

from conversational.backends.base import Backend, VectorStorage
from conversational.errors import SessionOwnerError
from conversational.memory.vector_memory import VectorMemory
from conversational.records import Pin, Record

_LOOKALIKES = ["john_doe", "john-doe", "John", "john", "john ", "%", "a:b", "../x", "'; --", "约翰"]


def _records(session_id: str, *ids: str, at: float = 1_700_000_000.25) -> list[Record]:
    return [Record(0, session_id, name, "turn", at, "user", None, f"text {name}", "", "") for name in ids]


def _seqs(backend: Backend, session_id: str, *ids: str) -> list[int]:
    return [record.seq for record in backend.append(session_id, None, _records(session_id, *ids))]


class BackendContract:
    """Subclass this in a test file, under a name that starts with `Test`, and give it a `backend` fixture.

    class TestMine(BackendContract):
        @pytest.fixture
        def backend(self, tmp_path):
            return MyBackend(tmp_path / "empty")
    """

    @pytest.fixture
    def backend(self) -> Any:
        raise NotImplementedError("Define a `backend` fixture that returns a new, empty backend.")

    @pytest.fixture
    def memory(self, backend: Backend) -> Iterator[VectorMemory]:
        with VectorMemory(backend, embedder=DeterministicFakeEmbedding(size=64)) as memory:
            yield memory

    def test_starts_empty(self, backend: Backend) -> None:
        assert (backend.sessions(), backend.read("s"), backend.pins()) == ([], [], [])
        assert backend.delete({"s": None, "t": [1]}) == 0

    def test_records_come_back_whole_and_in_order(self, backend: Backend) -> None:
        odd = Record(
            0, "s", "z", "t1", 1_700_000_000.123456, "tool", "Zoë", '😀 שלום\n"\\ ' * 5000, '{"a":"\\u0000"}', "r:1:k:"
        )
        given = [odd, odd._replace(id="a", name=None, text="", extra="", branch="")]
        stored = backend.append("s", None, given)
        assert [record._replace(seq=0) for record in stored] == given
        assert backend.read("s") == stored
        assert 0 < stored[0].seq < stored[1].seq
        assert backend.read("s", stored[0].seq) == stored[1:]

    def test_an_id_is_stored_once_per_session(self, backend: Backend) -> None:
        _seqs(backend, "s", "a")
        assert [record.id for record in backend.append("s", None, _records("s", "a", "b"))] == ["b"]
        assert len(_seqs(backend, "t", "a")) == 1

    def test_a_seq_is_never_used_again(self, backend: Backend) -> None:
        first = _seqs(backend, "s", "a", "b") + _seqs(backend, "t", "a")
        backend.delete({"s": None, "t": None})
        assert len({*first, *_seqs(backend, "s", "a", "b")}) == 5

    def test_summaries_follow_every_change(self, backend: Backend) -> None:
        def summary() -> tuple[int, int]:
            [session] = backend.sessions(session_id="s")
            return session.messages, session.last_seq

        backend.append("s", None, [])
        assert summary() == (0, 0)
        first, second = _seqs(backend, "s", "a", "b")
        assert summary() == (2, second)
        assert backend.sessions()[0].updated_at == datetime.fromtimestamp(1_700_000_000.25, UTC)
        assert backend.delete({"s": [second, second + 1000]}) == 1
        assert summary() == (1, first)
        backend.delete({"s": [first]})
        assert summary() == (0, 0)

    def test_deleting_stays_inside_its_session(self, backend: Backend) -> None:
        _seqs(backend, "s", "a")
        assert backend.delete({"s": _seqs(backend, "t", "a")}) == 0
        assert backend.delete({"s": []}) == 0
        assert len(backend.read("s")) == len(backend.read("t")) == 1

    def test_a_session_belongs_to_its_first_user(self, backend: Backend) -> None:
        _seqs(backend, "s", "a")
        backend.append("s", "ann", [])
        for other in ("bob", None):
            with pytest.raises(SessionOwnerError):
                backend.append("s", other, _records("s", "b"))
        assert [(s.session_id, s.user_id, s.messages) for s in backend.sessions(user_id="ann")] == [("s", "ann", 1)]
        assert backend.sessions(session_id="s", user_id="bob") == []
        backend.delete({"s": None})
        assert backend.append("s", "bob", _records("s", "b"))

    def test_ids_match_exactly(self, backend: Backend) -> None:
        for name in _LOOKALIKES:
            backend.append(name, name, _records(name, *_LOOKALIKES))
        for name in _LOOKALIKES:
            assert [session.session_id for session in backend.sessions(user_id=name)] == [name]
            assert [record.id for record in backend.read(name)] == _LOOKALIKES
            assert backend.delete({name: None}) == len(_LOOKALIKES)

    def test_pins(self, backend: Backend) -> None:
        backend.append("x", None, [])
        backend.set_pin("k", "old", session_id="x")
        backend.set_pin("k", "new", session_id="x")
        backend.set_pin("k", "hers", user_id="x")
        sessions, users = Pin("k", "new", session_id="x"), Pin("k", "hers", user_id="x")
        assert (backend.pins(session_id="x"), backend.pins(user_id="x")) == ([sessions], [users])
        assert set(backend.pins()) == set(backend.pins(session_id="x", user_id="x")) == {sessions, users}
        backend.delete({"x": None})
        assert backend.pins() == [users]
        backend.set_pin("k", None, user_id="x")
        assert backend.pins() == []

    def test_turns_from_many_threads_stay_whole(self, backend: Backend) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: _seqs(backend, "s", f"{n // 2}q", f"{n // 2}a"), range(64)))
        ids = [record.id for record in backend.read("s")]
        assert len(set(ids)) == len(ids) == backend.sessions()[0].messages == 64
        assert [name[:-1] for name in ids[::2]] == [name[:-1] for name in ids[1::2]]

    def test_vectors_go_with_their_records(self, backend: Backend) -> None:
        if not isinstance(backend, VectorStorage):
            return  # They are optional.
        first, second = _seqs(backend, "s", "a", "b")
        backend.write_vectors("one", {first: b"\0\1", second: b"\2"})
        assert backend.read_vectors("one", [first, second]) == {first: b"\0\1", second: b"\2"}
        assert backend.read_vectors("two", [first]) == {}
        backend.delete({"s": [first]})
        backend.write_vectors("one", {first: b"late"})
        assert backend.read_vectors("one", [first, second]) == {second: b"\2"}
        assert [backend.setting("k"), backend.setting("k", "a"), backend.setting("k", "b")] == [None, "a", "a"]
        backend.set_setting("k", "c")
        assert backend.setting("k") == "c"

    def test_a_record_is_replaced_in_its_place(self, backend: Backend) -> None:
        if type(backend).replace_record is Backend.replace_record:
            return  # It is optional.
        first, second = backend.append("s", "u", _records("s", "a", "b"))
        if isinstance(backend, VectorStorage):
            backend.write_vectors("one", {first.seq: b"old", second.seq: b"kept"})
        backend.replace_record(edited := first._replace(text="new", extra='{"a":1}'))
        assert backend.read("s") == [edited, second]
        assert [(s.messages, s.last_seq, s.edits) for s in backend.sessions(user_id="u")] == [(2, second.seq, 1)]
        if isinstance(backend, VectorStorage):
            assert backend.read_vectors("one", [first.seq, second.seq]) == {second.seq: b"kept"}

    def test_notes_are_counted_and_go_with_their_session(self, backend: Backend) -> None:
        if type(backend).write_note is Backend.write_note:
            return  # They are optional.
        _seqs(backend, "s", "a")
        for note_id, body in (("one", "old"), ("one", "new é"), ("two", "gone"), ("two", None)):
            backend.write_note("s", note_id, body)
        backend.write_note("missing", "one", "ignored")
        assert (backend.read_notes("s"), backend.read_notes("missing")) == ({"one": "new é"}, {})
        assert [session.note_writes for session in backend.sessions()] == [4]
        backend.delete({"s": None})
        _seqs(backend, "s", "a")
        assert backend.read_notes("s") == {}

    def test_a_memory_on_it_recalls_and_forgets(self, memory: VectorMemory) -> None:
        memory.add([("user", "My locker code is 7741.\0\ud83d"), ("assistant", "Saved.")], session_id="s", user_id="u")
        for number in range(4):
            memory.add([("user", f"Filler {number}"), ("assistant", "Fine.")], session_id="s", user_id="u")
        memory.pin("diet", "vegan", user_id="u")
        recall = memory.recall("locker code", session_id="s", user_id="u")
        assert recall.relevant[0].message.content == "My locker code is 7741.\0\ud83d"
        assert recall.relevant[0].cosine is not None
        assert (len(recall.history), [pin.text for pin in recall.pinned]) == (6, ["vegan"])
        assert memory.forget(user_id="u") == 10
        assert (memory.search("locker code", user_id="u"), memory.pins(user_id="u")) == ([], {})
