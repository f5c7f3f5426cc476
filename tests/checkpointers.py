"""LangGraph's own checkpointers."""

from contextlib import asynccontextmanager, contextmanager

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

KINDS = ["in memory", "sqlite", "postgres"]


def _address(kind, request):
    if kind == "postgres":
        return request.getfixturevalue("postgres")
    return str(request.getfixturevalue("tmp_path") / "threads.db")


@contextmanager
def open_saver(kind, request):
    if kind == "in memory":
        yield InMemorySaver()
        return
    with (PostgresSaver if kind == "postgres" else SqliteSaver).from_conn_string(_address(kind, request)) as saver:
        saver.setup()
        yield saver


@asynccontextmanager
async def open_async_saver(kind, request):
    opener = AsyncPostgresSaver if kind == "postgres" else AsyncSqliteSaver
    async with opener.from_conn_string(_address(kind, request)) as saver:
        await saver.setup()
        yield saver


def threads_of(saver):
    return {checkpoint.config["configurable"]["thread_id"] for checkpoint in saver.list(None)}
