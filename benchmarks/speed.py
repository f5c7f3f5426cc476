"""The cost of a turn (recall for a question, then durably add it and its reply) beside the peers'.

pip install --group peers
python benchmarks/speed.py
"""

import argparse
import logging
import os
import sqlite3
import tempfile
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np
from cached_embedder import CachedEmbedder
from workload import Chatter, Instant, MiniLM, fill, interleaved, milliseconds, take_turn

from conversational import VectorMemory


class Contender:
    def drain(self):
        """Finish any work that was put off."""

    def rest(self):
        """Called after each turn, and not timed."""


class Ours(Contender):
    def __init__(self, folder, embedder, messages):
        # With a low threshold, so that every turn has hits.
        self.open = partial(VectorMemory, folder / f"{type(self).__name__}.db", embedder=embedder, related_cosine=0.3)
        self.memory = self.open()
        fill(self.memory, messages)

    def turn(self, question, reply):
        take_turn(self.memory, question, reply)

    def drain(self):
        self.memory.flush()


class WithProfile(Ours):
    def turn(self, question, reply):
        take_turn(self.memory, question, reply, profile=True)


class Cold(Ours):
    """Each turn opens the memory anew. The model is loaded."""

    def turn(self, question, reply):
        self.memory = self.open()
        super().turn(question, reply)

    def rest(self):
        self.memory.close()


class Floor(Contender):
    """One query embedding and one commit."""

    def __init__(self, folder, embedder, messages):
        self.embedder, self.db = embedder, sqlite3.connect(folder / "floor.db")
        self.db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (question, reply)"
        )

    def turn(self, question, reply):
        self.embedder.embed_query(question)
        with self.db:
            self.db.execute("INSERT INTO log VALUES (?, ?)", (question, reply))


class Chroma(Contender):
    def __init__(self, folder, embedder, messages):
        import chromadb

        client = chromadb.PersistentClient(folder / "chroma", chromadb.Settings(anonymized_telemetry=False))
        self.embedder = embedder
        self.collection = client.create_collection("memory", metadata={"hnsw:space": "cosine"}, embedding_function=None)
        for start in range(0, len(messages), 1000):
            self._add([text for _, text in messages[start : start + 1000]])

    def _add(self, texts):
        ids, metadatas = [uuid4().hex for _ in texts], [{"session": "s"}] * len(texts)
        self.collection.add(ids, self.embedder.embed_documents(texts), metadatas, texts)

    def turn(self, question, reply):
        assert self.collection.query([self.embedder.embed_query(question)], n_results=5, where={"session": "s"})["ids"][
            0
        ]
        self._add([question, reply])


class SqliteStore(Contender):
    def __init__(self, folder, embedder, messages):
        from langgraph.store.sqlite import SqliteStore

        if hasattr(sqlite3.Connection, "enable_load_extension"):
            driver = sqlite3
        else:
            import pysqlite3 as driver
        connection = driver.connect(str(folder / "store.db"), check_same_thread=False, isolation_level=None)
        self.store = SqliteStore(connection, index={"dims": 384, "embed": embedder, "fields": ["text"]})
        self.store.setup()
        for start in range(0, len(messages), 500):
            self._add([text for _, text in messages[start : start + 500]])

    def _add(self, texts):
        from langgraph.store.base import PutOp

        self.store.batch([PutOp(("s",), uuid4().hex, {"text": text}) for text in texts])

    def turn(self, question, reply):
        assert self.store.search(("s",), query=question, limit=5)
        self._add([question, reply])


class Mem0(Contender):
    """With `infer=False`, so no LLM call; and without its optional BM25 model."""

    def __init__(self, folder, embedder, messages):
        os.environ.update(MEM0_TELEMETRY="False", MEM0_DIR=str(folder / "mem0"))
        logging.getLogger("mem0").setLevel(logging.ERROR)
        from mem0 import Memory

        store = {"path": str(folder / "qdrant"), "on_disk": True, "embedding_model_dims": 384}
        self.memory = Memory.from_config(
            {
                "vector_store": {"provider": "qdrant", "config": store},
                "embedder": {"provider": "langchain", "config": {"model": embedder}},
                "llm": {"provider": "openai", "config": {"api_key": "unused"}},
                "history_db_path": str(folder / "history.db"),
            }
        )
        texts = [text for _, text in messages]
        payloads = [{"data": text, "user_id": "s"} for text in texts]
        self.memory.vector_store.insert(embedder.embed_documents(texts), payloads, [str(uuid4()) for _ in texts])

    def turn(self, question, reply):
        self.memory.search(question, filters={"user_id": "s"}, top_k=5)
        said = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        self.memory.add(said, user_id="s", infer=False)


PEERS = {"mem0": Mem0, "Chroma": Chroma, "SqliteStore": SqliteStore}
OURS = {"warm": Ours, "with the profile": WithProfile, "cold": Cold}
CONTENDERS = {**PEERS, "floor": Floor, **OURS}


def back_to_back(contenders, chatter, blocks=3, turns=10):
    """The mean cost of a turn with no pause, including the work that is put off."""

    def block(contender, batch):
        for turn in batch:
            contender.turn(*turn)
        contender.drain()

    times = {name: [] for name in contenders}
    for _ in range(blocks):
        batch = [chatter.turn() for _ in range(turns)]
        for name, contender in contenders.items():
            times[name].append(milliseconds(block, contender, batch) / turns)
    return {name: np.mean(ms) for name, ms in times.items()}


def row(label, times, form):
    """Ours are followed by the fastest peer's time divided by them."""
    fastest = min(times[name][0] for name in PEERS if name in times)
    ratios = {name: f" (**{fastest / times[name][0]:.1f}×**)" for name in OURS if name in times}
    return {"messages, embedder": label} | {name: form.format(*ms) + ratios.get(name, "") for name, ms in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 10_000])
    parser.add_argument("--embedders", nargs="+", choices=["MiniLM", "instant"], default=["MiniLM", "instant"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    paused, unpaused = [], []
    for kind in args.embedders:
        for size in args.sizes:
            embedder, messages = MiniLM() if kind == "MiniLM" else Instant(), Chatter(size).messages(size)
            with tempfile.TemporaryDirectory() as folder:
                embedder.prefill = CachedEmbedder() if kind == "MiniLM" else None
                contenders = {
                    name: CONTENDERS[name](Path(folder), embedder, messages) for name in [*args.peers, "floor", *OURS]
                }
                contenders["with the profile"].turn(*Chatter(1).turn())  # Any judge is fitted now.
                contenders["with the profile"].drain()
                embedder.prefill, chatter = None, Chatter(0)
                turns = {name: contender.turn for name, contender in contenders.items()}
                times = interleaved(turns, chatter, args.rounds, after=lambda name, own=contenders: own[name].rest())
                del contenders["cold"]
                means = back_to_back(contenders, chatter)
            paused.append(row(f"{size:,}, {kind}", times, "{:.1f} / {:.1f}"))
            unpaused.append(row(f"{size:,}, {kind}", {name: (mean,) for name, mean in means.items()}, "{:.1f}"))
    for title, rows in (("With pauses, p50 / p95 in ms", paused), ("Back to back, mean in ms", unpaused)):
        print(f"\n{title}\n\n| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
        print("\n".join(f"| {' | '.join(cells.values())} |" for cells in rows))


if __name__ == "__main__":
    main()
