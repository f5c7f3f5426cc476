import os
import uuid

import pytest
from helpers import FakeOpenAI, chroma_server
from hypothesis import HealthCheck, settings

from conversational import VectorMemory

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_downloads_but_the_model():
    """Fetch the embedder once. After that nothing, tiktoken's vocabulary included, is asked of the network."""
    with VectorMemory() as memory:
        memory.add("hello", session_id="s")
        assert memory.flush(), "The tests need the default embedder: connect to the network once."
    os.environ.update(CONVERSATIONAL_OFFLINE="1", LANGSMITH_TRACING="false")
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "CONVERSATIONAL_MEMORY"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def shared_memory():
    with VectorMemory() as memory:
        yield memory


@pytest.fixture
def memory(shared_memory):
    """An empty memory with the real embedder, which is loaded once."""
    yield shared_memory
    for session in shared_memory._log.sessions():  # Empty ones too.
        shared_memory.forget(session_id=session.session_id)
    shared_memory.forget(user_id="u")


@pytest.fixture
def db(tmp_path):
    return tmp_path / "memory.db"


@pytest.fixture
def openai_server(monkeypatch):
    with FakeOpenAI() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-test")
        yield server


def require(found, reason):
    if not found:
        pytest.fail(reason) if os.environ.get("CONVERSATIONAL_REQUIRE_ALL") else pytest.skip(reason)


@pytest.fixture(scope="session")
def postgres_server():
    from postgres_server import PostgresServer, binaries

    require(binaries(), "PostgreSQL with pgvector is not installed; put initdb on PATH to run these tests")
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def pooler_port(postgres_server):
    from postgres_server import pooler_binary

    require(pooler_binary(), "PgBouncer is not installed; put pgbouncer on PATH to run these tests")
    with postgres_server.pooler() as port:
        yield port


@pytest.fixture
def postgres(postgres_server):
    """The URL of a new, empty database."""
    return postgres_server.create_database(f"t{uuid.uuid4().hex}")


@pytest.fixture
def pooled_postgres(postgres, postgres_server, pooler_port):
    """The same, through PgBouncer in transaction mode."""
    return postgres.replace(f":{postgres_server.port}/", f":{pooler_port}/")


@pytest.fixture(params=["db", "postgres", "pooled_postgres"], ids=["sqlite", "postgres", "pgbouncer"])
def location(request):
    return str(request.getfixturevalue(request.param))


@pytest.fixture(scope="session")
def chroma_url(tmp_path_factory):
    with chroma_server(tmp_path_factory.mktemp("chroma")) as (url, _):
        yield url
