"""What `chat.forget` of a small user costs alone, and beside many turns of others. It uses a stand-in for the model.

python benchmarks/forgetting.py [--postgres URL] [--turns N]
"""

import argparse
import statistics
import tempfile
import threading
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import numpy as np
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from workload import Chatter, Instant, milliseconds

from conversational import VectorMemory, with_memory
from conversational.testing import StandInModel

TURNS_A_THREAD, OWN_TURNS, ROUNDS = 100, 5, 15


def open_chat(kind, folder, postgres, closing):
    location, saver = folder / f"{uuid4().hex}.db", InMemorySaver()
    if kind == "SQLite":
        from langgraph.checkpoint.sqlite import SqliteSaver

        saver = closing.enter_context(SqliteSaver.from_conn_string(f"{location}.threads"))
    elif kind == "PostgreSQL":
        import psycopg
        from langgraph.checkpoint.postgres import PostgresSaver

        name = f"forgetting_{uuid4().hex}"
        with psycopg.connect(postgres, autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        location = psycopg.conninfo.make_conninfo(postgres, dbname=name)
        saver = closing.enter_context(PostgresSaver.from_conn_string(location))
        saver.setup()
    memory = closing.enter_context(VectorMemory(location, embedder=Instant(), related_cosine=0.3))
    model = StandInModel(reply=lambda messages: model.prompts.clear() or "I see.")
    return with_memory(create_agent(model), memory, checkpointer=saver, trim_thread=True)


def talk(chat, chatter, user, turns):
    for _ in range(turns):
        config = {"configurable": {"thread_id": user, "user_id": user}}
        chat.invoke({"messages": [("user", chatter.turn()[0])]}, config)


def cost_of_forgetting(chat, chatter, *, traced):
    """In milliseconds, or if `traced`, in the most kilobytes held."""
    talk(chat, chatter, "small", OWN_TURNS)
    chat.memory.flush()
    if not traced:
        return milliseconds(lambda: chat.forget(user_id="small"))
    tracemalloc.start()
    chat.forget(user_id="small")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1024


def bystanders_p95(chat, chatter, *, while_forgetting):
    """Of the turns of another user. Meanwhile, small users are forgotten one after another."""
    users = [f"leaving-{number}" for number in range(40)] if while_forgetting else []
    for user in users:
        talk(chat, chatter, user, OWN_TURNS)
    chat.memory.flush()

    def forget_all():
        for user in users:
            chat.forget(user_id=user)
            time.sleep(0.02)

    forgetting, times = threading.Thread(target=forget_all), []
    forgetting.start()
    while forgetting.is_alive() or (not users and len(times) < 60):
        times.append(milliseconds(talk, chat, chatter, f"bystander-{bool(users)}-{len(times) // 10}", 1))
    return np.percentile(times, 95)


def compared(first, second, unit):
    return f"{first:,.0f} and {second:,.0f} {unit}: {second / first:.1f}×"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgres", metavar="URL", help="a scratch server, on which databases may be created")
    parser.add_argument("--turns", type=int, default=5000)
    args = parser.parse_args()
    print(
        "| checkpointer | time, alone and beside others | peak memory, the same | another's p95, idle and meanwhile |"
    )
    print("|---|---|---|---|")
    for kind in ["in memory", "SQLite", *(["PostgreSQL"] if args.postgres else [])]:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as closing:
            chatter = Chatter(1)
            chats = [open_chat(kind, Path(folder), args.postgres, closing) for _ in ("alone", "beside others")]
            for number in range(args.turns // TURNS_A_THREAD):
                talk(chats[1], chatter, f"other-{number}", TURNS_A_THREAD)
            cells = []
            for traced, unit in ((False, "ms"), (True, "KB")):
                rounds = [[cost_of_forgetting(chat, chatter, traced=traced) for chat in chats] for _ in range(ROUNDS)]
                cells.append(compared(*map(statistics.median, zip(*rounds, strict=True)), unit))
            p95s = [bystanders_p95(chats[1], chatter, while_forgetting=busy) for busy in (False, True)]
            print(f"| {kind} | {' | '.join(cells)} | {compared(*p95s, 'ms')} |", flush=True)


if __name__ == "__main__":
    main()
