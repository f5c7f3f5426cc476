"""PostgreSQL as it is run: a schema for each tenant, roles with few rights, and upgrades beside other work."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from helpers import ROOT, WordHash, ask, exchange, react, thread
from langgraph.checkpoint.memory import InMemorySaver

from conversational import InvalidInputError, SimpleMemory, StorageError, VectorMemory, with_memory


def run(url, statements):
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(statements)


def restore(url, version):
    run(url, (ROOT / f"tests/fixtures/format-{version}.sql").read_text(encoding="utf-8"))


@pytest.fixture
def role(postgres):
    """A role with no rights yet, and its URL."""
    name = f"r{uuid.uuid4().hex}"
    run(postgres, f"CREATE ROLE {name} LOGIN PASSWORD 'hunter2secret'")
    return name, postgres.replace("tester", name)


@pytest.mark.parametrize("index", ["exact", "pgvector"])
def test_new_schemas_are_their_own_beside_a_memory_in_public(postgres, caplog, index):
    restore(postgres, 2)
    with (
        VectorMemory(f"{postgres}?schema=acme", embedder=WordHash(), index=index) as acme,
        VectorMemory(f"{postgres}?schema=globex", embedder=WordHash(), index=index) as globex,
    ):
        exchange(acme, "Our price is ZQ41", user_id="alice")
        assert acme.search("price", user_id="alice") and not globex.search("price", user_id="alice")
        assert globex.sessions() == [] and len(acme.sessions()) == 1
    assert ["'public'" in record.message for record in caplog.records] == [True, True]
    with SimpleMemory(f"{postgres}?schema=acme"), SimpleMemory(postgres) as public:
        assert public.sessions("alice") and "ZQ41" not in str(public.browse(user_id="alice"))
    assert len(caplog.records) == 2


def test_a_role_needs_no_more_than_its_own_schema(postgres, role):
    name, url = role
    run(postgres, f"CREATE SCHEMA own AUTHORIZATION {name}; CREATE SCHEMA closed")
    with SimpleMemory(postgres) as public:
        run(postgres, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {name}")
        with SimpleMemory(f"{url}?schema=own") as memory:
            exchange(memory, "Hello")
        assert public.sessions() == []
    for schema in ("closed", "missing"):
        with pytest.raises(StorageError, match=f"schema '{schema}'"):
            SimpleMemory(f"{url}?schema={schema}")


def test_a_schemas_name_is_never_cut_short(postgres):
    with pytest.raises(InvalidInputError, match="63"):
        SimpleMemory(f"{postgres}?schema={'x' * 64}")


@pytest.mark.parametrize("version", [1, 2])
def test_the_applications_role_keeps_its_rights_through_a_migration(postgres, role, version):
    name, url = role
    restore(postgres, version)
    tables = "conversational_settings conversational_sessions conversational_messages conversational_pins"
    run(
        postgres,
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables.replace(' ', ',')}, conversational_vectors TO {name}",
    )
    with pytest.raises(StorageError, match="once as the role that owns"):
        SimpleMemory(url)
    VectorMemory(postgres, embedder=WordHash(), index="pgvector").close()
    with VectorMemory(url, embedder=WordHash(), index="pgvector") as memory:
        memory.reindex()
        chat = with_memory(react()[1], memory, checkpointer=InMemorySaver())
        assert chat.invoke(ask("Hello", "new", user_id="alice"), thread())["memory_report"]["errors"] == []
        assert chat.forget(user_id="alice") > 2


def test_a_migration_behind_a_long_read_blocks_nobody_and_says_why_it_waits(postgres, monkeypatch):
    restore(postgres, 1)
    monkeypatch.setattr("conversational.backends.postgres_migration.PATIENCE_SECONDS", 2, raising=False)
    with psycopg.connect(postgres) as backup, psycopg.connect(postgres, autocommit=True) as old_worker:
        backup.execute("SELECT * FROM conversational_sessions")
        old_worker.execute("SET statement_timeout = '5s'")
        with ThreadPoolExecutor(1) as pool:
            opening = pool.submit(SimpleMemory, postgres)
            while not opening.done():
                old_worker.execute("SELECT * FROM conversational_sessions")
                threading.Event().wait(0.05)
            with pytest.raises(StorageError, match="pg_dump"):
                opening.result()
    with SimpleMemory(postgres) as memory:
        assert memory.sessions("alice")
