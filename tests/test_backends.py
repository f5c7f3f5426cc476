"""Every built-in backend, and the example of a user's own, against the shipped contract."""

import pytest
from helpers import WordHash, exchange

from conversational import Backend, SimpleMemory, VectorMemory
from conversational.backends import open_backend
from conversational.testing import BackendContract
from examples.own_backend import JsonFileBackend


class TestInProcess(BackendContract):
    @pytest.fixture
    def backend(self):
        return open_backend(None)


class TestBuiltIn(BackendContract):
    @pytest.fixture
    def backend(self, location):
        backend = open_backend(location)
        yield backend
        backend.close()


class TestExample(BackendContract):
    @pytest.fixture
    def backend(self, tmp_path):
        return JsonFileBackend(tmp_path / "log.json")


def test_an_incomplete_backend_fails_at_construction():
    class Incomplete(Backend):
        def read(self, session_id, after=0):
            return []

    with pytest.raises(TypeError, match="append"):
        Incomplete()


def test_an_empty_and_so_falsy_backend_is_the_one_used(tmp_path):
    class Sized(JsonFileBackend):
        def __len__(self):
            return len(self.sessions())

    backend = Sized(tmp_path / "log.json")
    exchange(SimpleMemory(backend), "Hello")
    assert len(backend.read("s")) == 2


def test_vectors_are_recomputed_for_a_backend_that_keeps_none(tmp_path):
    exchange(VectorMemory(JsonFileBackend(tmp_path / "log.json"), embedder=WordHash()), "The cat sleeps")
    reopened = VectorMemory(JsonFileBackend(tmp_path / "log.json"), embedder=WordHash())
    assert reopened.search("the cat sleeps", session_id="s")[0].cosine == pytest.approx(1)
