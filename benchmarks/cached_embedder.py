"""A local embedder behind a file cache, so that a second run takes seconds."""

import hashlib
import sqlite3
import threading
from pathlib import Path

import numpy as np
from langchain_core.embeddings import Embeddings

from conversational.embedders import open_embedder

CACHE = Path(__file__).parent.parent / ".cache"


class CachedEmbedder(Embeddings):
    def __init__(self, model: str = "local"):
        CACHE.mkdir(exist_ok=True)
        self.model, self._model = model, open_embedder(model)
        self._lock = threading.Lock()
        self._db = sqlite3.connect(CACHE / f"{model}.db", timeout=60, check_same_thread=False)
        self._db.execute("PRAGMA synchronous = OFF")
        self._db.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, data BLOB)")
        self._known = dict(self._db.execute("SELECT * FROM vectors"))

    def embed_documents(self, texts):
        keys = [hashlib.sha256(text.encode()).digest() for text in texts]
        if missing := {key: text for key, text in zip(keys, texts, strict=True) if key not in self._known}:
            fresh = dict(zip(missing, map(np.ndarray.tobytes, self._model.embed(list(missing.values()))), strict=True))
            with self._lock, self._db:
                self._known.update(fresh)
                self._db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", fresh.items())
        return np.array([np.frombuffer(self._known[key], np.float32) for key in keys])

    def embed_query(self, text):
        return self.embed_documents([text])[0]
