"""Text, embedders and a stopwatch for the speed benchmarks."""

import json
import statistics
import time
import zlib

import numpy as np
from huggingface_hub import hf_hub_download
from langchain_core.embeddings import Embeddings

from conversational.embedders.local import _DEFAULT_MODEL, _DEFAULT_REVISION, LocalEmbedder

PAUSE_SECONDS = 0.1


class Chatter:
    """Seeded text from 20,000 English words at Zipf's frequencies: questions of 8 to 25 words, replies of 30 to 110.

    One question in three is a statement that the words' model takes to last, so that a profile has work to do.
    """

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        with open(hf_hub_download(_DEFAULT_MODEL, "tokenizer.json", revision=_DEFAULT_REVISION), "rb") as file:
            vocabulary = json.load(file)["model"]["vocab"]  # In order of frequency.
        self.words = np.array(
            [word for word in vocabulary if word.isascii() and word.isalpha() and len(word) > 1][:20_000]
        )
        self.cumulative = np.cumsum(1 / np.arange(3, len(self.words) + 3))

    def _text(self, low, high, end):
        draws = self.random.uniform(0, self.cumulative[-1], self.random.integers(low, high + 1))
        return " ".join(self.words[np.searchsorted(self.cumulative, draws)]).capitalize() + end

    def turn(self):
        said = (
            f"I always prefer {self._text(5, 22, '.').lower()}"
            if self.random.random() < 1 / 3
            else self._text(8, 25, "?")
        )
        return said, self._text(30, 110, ".")

    def messages(self, count):
        return [pair for _ in range(count // 2) for pair in zip(("user", "assistant"), self.turn(), strict=True)]


class MiniLM(Embeddings):
    """The default model, behind the interface that the peers take. `prefill` answers while a store is being filled."""

    def __init__(self):
        self.model, self.prefill = LocalEmbedder(""), None

    def embed_documents(self, texts):
        return self.prefill.embed_documents(texts) if self.prefill else self.model.embed(texts).tolist()

    def embed_query(self, text):
        return self.embed_documents([text])[0]


class Instant(Embeddings):
    """Costs next to nothing. Its vectors share a direction, so that every search has hits to return."""

    def __init__(self):
        table = np.random.default_rng(0).normal(0.6, 1, (20_011, 384))
        self.table = table / np.linalg.norm(table, axis=1, keepdims=True)

    def embed_documents(self, texts):
        return self.table[[zlib.crc32(text.encode()) % len(self.table) for text in texts]].tolist()

    def embed_query(self, text):
        return self.embed_documents([text])[0]


def fill(memory, messages, session_id="s"):
    for start in range(0, len(messages), 1000):
        memory.add(messages[start : start + 1000], session_id=session_id)
        memory.flush()


def take_turn(memory, question, reply, session_id="s", user_id=None, **options):
    memory.recall(question, session_id=session_id, user_id=user_id, **options)
    memory.add([("user", question), ("assistant", reply)], session_id=session_id, user_id=user_id)


def milliseconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - start) * 1000


def interleaved(turns_by_name, chatter, rounds, warm_up=3, after=lambda name: None):
    """Each contender takes the same turns, in rotation, with a pause as in a chat. Returns (p50, p95) for each."""
    times = {name: [] for name in turns_by_name}
    for _ in range(rounds + warm_up):
        turn = chatter.turn()
        for name, take in turns_by_name.items():
            times[name].append(milliseconds(take, *turn))
            after(name)
            time.sleep(PAUSE_SECONDS)
    return {name: (statistics.median(ms[warm_up:]), np.percentile(ms[warm_up:], 95)) for name, ms in times.items()}
