"""How the cost grows: with the wrapper, the file, the session, the number of sessions and the number of workers.

python benchmarks/scale.py [CHECK ...] [--postgres URL]
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from functools import partial
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import numpy as np
from workload import PAUSE_SECONDS, Chatter, Instant, MiniLM, fill, interleaved, milliseconds, take_turn

from conversational import SimpleMemory, VectorMemory, with_memory

CHECKS = {}
INSTANT = Instant()


def check(function):
    CHECKS[function.__name__] = function


def filled(path, size, **settings):
    memory = VectorMemory(path, embedder=Instant(), related_cosine=0.3, **settings)
    fill(memory, Chatter(1).messages(size))
    return memory


def held_by(work):
    """Megabytes of Python and NumPy memory that `work` leaves allocated, and the most that it ever held."""
    tracemalloc.start()
    work()
    held = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [size / 2**20 for size in held]


@check
def wrapper(folder, args):
    from langchain.agents import create_agent

    from conversational import MemoryMiddleware
    from conversational.testing import StandInModel

    chatter = Chatter(2)
    reply = []
    model = StandInModel(reply=lambda messages: reply[-1])
    graphs = {
        "bare": create_agent(model),
        "wrapped": with_memory(create_agent(model), filled(folder / "a.db", 500)),
        "middleware": create_agent(model, middleware=[MemoryMiddleware(filled(folder / "b.db", 500))]),
    }

    def turn(graph, question, answer):
        reply.append(answer)
        graph.invoke({"messages": [("user", question)], "session_id": "s"})

    times = interleaved({name: partial(turn, graph) for name, graph in graphs.items()}, chatter, 60)
    for name, (p50, _) in times.items():
        print(f"{name}: {p50:.2f} ms, which adds {p50 / times['bare'][0] - 1:.1f}× the bare agent's time")


@check
def actions(folder, args):
    """A turn of five tool calls, with and without `remember_tools`, at 500 messages and with the default embedder."""
    from langchain.agents import create_agent
    from langchain_core.messages import AIMessage

    from conversational.testing import StandInModel

    def look_up(order: str) -> dict:
        """Look an order up."""
        return {"order": order, "state": "shipped", "parcel": f"P-{order[::-1]}"}

    def reply(at_once, messages):
        asked = max(place for place, message in enumerate(messages) if message.type == "human")
        if sum(message.type == "tool" for message in messages[asked:]) == 5:
            return "All five are on their way."
        calls = [{"name": "look_up", "args": {"order": uuid4().hex[:6]}, "id": uuid4().hex} for _ in range(at_once)]
        return AIMessage("", tool_calls=calls)

    def turn(chat, question, answer):
        chat.invoke({"messages": [("user", question)], "session_id": "s"})

    for at_once, title in ((1, "one after another"), (5, "at once")):
        agent, chats = create_agent(StandInModel(reply=partial(reply, at_once)), [look_up]), {}
        for remembers in (False, True):
            fill(memory := VectorMemory(folder / f"{at_once}{remembers}.db"), Chatter(1).messages(500))
            chats[remembers] = with_memory(agent, memory, remember_tools=remembers)
        turns = {name: partial(turn, chat) for name, chat in chats.items()}
        times = interleaved(turns, Chatter(2), 40, after=lambda name, chats=chats: chats[name].memory.flush())
        without, kept = times[False][0], times[True][0]
        print(f"{title}: {without:.1f} ms, and {kept:.1f} ms with remember_tools: {kept / without:.2f}×")


@check
def other_sessions(folder, args):
    memories, others = {}, Chatter(3).messages(1000)
    for size in (1000, 1_000_000):
        with VectorMemory(folder / f"{size}.db", embedder=Instant(), related_cosine=0.3) as memory:
            for session in range(size // 1000):
                fill(memory, others, session)
        memories[size] = filled(folder / f"{size}.db", 500)
    small, large = interleaved(
        {n: partial(take_turn, memory) for n, memory in memories.items()}, Chatter(2), 60
    ).values()
    print(f"among 1,000 messages: {small[0]:.2f} ms; among 1,000,000: {large[0]:.2f} ms; {large[0] / small[0]:.2f}×")


def reopened(location):
    return VectorMemory(location, embedder=INSTANT, related_cosine=0.3)


def cold_turn(location, chatter, session_id="s"):
    """The milliseconds from opening a memory to the end of its first turn."""
    started = time.perf_counter()
    with reopened(location) as memory:
        take_turn(memory, *chatter.turn(), session_id)
        return (time.perf_counter() - started) * 1000


@check
def long_session(folder, args):
    chatter, paths, sizes = Chatter(2), {}, (10_000, 100_000)
    for size in sizes:
        paths[size] = folder / f"{size}.db"
        with filled(paths[size], size) as memory:
            fill(memory, chatter.messages(10), "small")
    memories = {size: reopened(path) for size, path in paths.items()}
    megabytes = [held_by(partial(take_turn, memories[size], *chatter.turn()))[1] for size in sizes]
    cold = np.median([[cold_turn(paths[size], chatter) for size in sizes] for _ in range(5)], axis=0)
    warm = interleaved({size: partial(take_turn, memories[size]) for size in sizes}, chatter, 20)
    pages = np.median(
        [[milliseconds(partial(memories[n].browse, session_id="s")) for n in sizes] for _ in range(30)], axis=0
    )
    rows = {"a warm turn, ms": [warm[size][0] for size in sizes], "a cold turn, ms": cold}
    for name, (small, large) in (rows | {"its peak memory, MB": megabytes, "a page of browse, ms": pages}).items():
        print(f"{name}: {small:.1f} at 10,000 messages, and {large:.1f} at 100,000; {large / small:.1f}×")

    memory, beside = VectorMemory(folder / "100000.db", embedder=Instant(), related_cosine=0.3), []
    loading = threading.Thread(target=take_turn, args=(memory, *chatter.turn()))
    loading.start()
    while loading.is_alive():
        beside.append(milliseconds(take_turn, memory, *chatter.turn(), "small"))
        time.sleep(0.02)
    p50, p95, worst = np.percentile(beside, (50, 95, 100))
    print(f"a small session while the 100,000 load: p50 {p50:.0f} ms, p95 {p95:.0f} ms, worst {worst:.0f} ms")


@check
def cold_on_postgres(folder, args):
    if not args.postgres:
        print("skipped: pass --postgres with the URL of a scratch database")
        return
    from conversational.backends.postgres_pool import Pool

    def counted(pool, *query):
        found = rows(pool, *query)
        sizes.append(sum(len(value) if isinstance(value, bytes | str) else 8 for row in found for value in row))
        return found

    chatter, rows = Chatter(2), Pool.rows
    for size in (500, 10_000):
        session, sizes = uuid4(), []
        with reopened(args.postgres) as memory:
            fill(memory, Chatter(1).messages(size), session)
        ms = statistics.median(cold_turn(args.postgres, chatter, session) for _ in range(7))
        with patch.object(Pool, "rows", counted):
            cold_turn(args.postgres, chatter, session)
        print(f"{size:,} messages: {ms:.0f} ms with connecting, and {sum(sizes) / 2**20:.1f} MB of values read")


@check
def sessions_of_a_user(folder, args):
    """Both users have 10,000 messages."""
    turns = {}
    for sessions in (500, 5000):
        memory, chatter = filled(folder / f"{sessions}.db", 0), Chatter(1)
        for session in range(sessions):
            memory.add(chatter.messages(10_000 // sessions), session_id=session, user_id="u")
        memory.flush()
        turns[sessions] = partial(take_turn, memory, user_id="u")
    few, many = (p50 for p50, _ in interleaved(turns, Chatter(2), 40).values())
    print(f"500 sessions: {few:.1f} ms; 5,000: {many:.1f} ms; {many / few:.2f}×")


@check
def after_erasure(folder, args):
    memory, chatter, times = filled(folder / "m.db", 10_000), Chatter(2), {"nothing": [], "undo": [], "forget": []}
    old = iter(memory.history("s")[::50])
    erasures = {
        "undo": lambda: memory.undo("s"),
        "forget": lambda: memory.forget(session_id="s", message_id=next(old).id),
    }
    take_turn(memory, *chatter.turn())
    for _ in range(15):
        for name, taken in times.items():
            time.sleep(PAUSE_SECONDS)
            erasures.get(name, lambda: None)()
            taken.append(milliseconds(take_turn, memory, *chatter.turn()))
    for name, taken in times.items():
        median = statistics.median(taken)
        print(f"a turn after {name}: {median:.1f} ms, {median / statistics.median(times['nothing']):.1f}×")


@check
def beside_a_huge_message(folder, args):
    """With the default embedder."""
    with VectorMemory(folder / "m.db") as memory:
        chatter = Chatter(1)
        fill(memory, chatter.messages(100))
        [(_, idle)] = interleaved({"idle": partial(take_turn, memory)}, chatter, 60).values()
        memory.add([" ".join(text for _, text in chatter.messages(4400))[:1_000_000]], session_id="other")
        [(_, busy)] = interleaved({"busy": partial(take_turn, memory)}, chatter, 60).values()
        assert len(memory._engine.deriver), "The message was done before the turns were."
    print(f"p95: {idle:.0f} ms when idle, {busy:.0f} ms meanwhile; {busy / idle:.1f}×")


@check
def many_sessions(folder, args):
    chatter = Chatter(2)
    with VectorMemory(folder / "m.db", embedder=Instant(), related_cosine=0.3) as memory:
        for session in range(10_000):
            memory.add(chatter.messages(10), session_id=session)
    with VectorMemory(folder / "m.db", embedder=Instant(), related_cosine=0.3, cache_mb=64) as memory:
        memory.recall("Warm up", session_id=0)

        def visit():
            for session in range(10_000):
                memory.recall(chatter.turn()[0], session_id=session)

        print("10,000 sessions visited with cache_mb=64: {:.0f} MB held, {:.0f} MB at the peak".format(*held_by(visit)))


@check
def bulk_load(folder, args):
    embedder, ratios = MiniLM(), []
    embedder.embed_query("Load the model")
    for round_ in range(3):
        messages, path = Chatter(round_).messages(1000), folder / f"{round_}.jsonl"
        path.write_text("\n".join(json.dumps({"role": role, "content": text}) for role, text in messages))
        alone = milliseconds(embedder.model.embed, [text for _, text in messages])
        with VectorMemory(folder / f"{round_}.db") as memory:
            memory.recall("Load the model", session_id="s")
            ratios.append(alone / milliseconds(partial(memory.load, path, session_id="s")))
    print(
        f"load runs at {statistics.median(ratios):.0%} of the embedder's own speed, {1e6 / alone:.0f} messages a second"
    )


@check
def start_up(folder, args):
    commands = {
        "import langgraph.graph": ["-c", "import langgraph.graph"],
        "import conversational": ["-c", "import conversational"],
        "from conversational import with_memory": ["-c", "from conversational import with_memory"],
        "conversational --help": ["-m", "conversational", "--help"],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    rounds = [[milliseconds(run, [sys.executable, *command]) for command in commands.values()] for _ in range(9)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, ms in zip(commands, medians, strict=True):
        print(f"{name}: {ms:.0f} ms, {ms / medians[0]:.2f}×")


@check
def storage(folder, args):
    choices = {"SQLite, exact": (None, "exact"), "SQLite, Chroma": (None, "chroma")}
    if args.postgres:
        choices |= {"PostgreSQL, exact": (args.postgres, "exact"), "PostgreSQL, pgvector": (args.postgres, "pgvector")}
    for size in (500, 10_000):
        turns = {}
        for name, (location, index) in choices.items():
            memory, session = (
                VectorMemory(
                    location or folder / f"{size}{index}.db", embedder=Instant(), related_cosine=0.3, index=index
                ),
                uuid4(),
            )
            fill(memory, Chatter(1).messages(size), session)
            turns[name] = partial(take_turn, memory, session_id=session)
        print(
            f"{size:,} messages:",
            "; ".join(f"{name} {p50:.1f} ms" for name, (p50, _) in interleaved(turns, Chatter(2), 30).items()),
        )


def _work(url, start, seconds):
    chatter, session = Chatter(4), uuid4()
    with VectorMemory(url, embedder=Instant(), related_cosine=0.3) as memory:
        fill(memory, chatter.messages(500), session)
        start.wait()
        turns, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            take_turn(memory, *chatter.turn(), session)
            turns += 1
        memory.flush()
        return turns / (time.perf_counter() - began)


@check
def workers(folder, args):
    if not args.postgres:
        print("skipped: pass --postgres with the URL of a scratch database")
        return
    SimpleMemory(args.postgres).close()
    context = multiprocessing.get_context("spawn")
    for count in (1, 2, 4):
        with context.Manager() as manager, context.Pool(count) as pool:
            rates = pool.starmap(_work, [(args.postgres, manager.Barrier(count), 5)] * count, chunksize=1)
        print(f"{count} workers: {sum(rates):.0f} turns a second")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--postgres", metavar="URL")
    args = parser.parse_args()
    for name in args.checks or CHECKS:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            CHECKS[name](Path(folder), args)


if __name__ == "__main__":
    main()
