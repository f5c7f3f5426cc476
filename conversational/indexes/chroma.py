"""Chroma: embedded, on a server, or through the user's client. One collection holds a whole memory."""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from conversational.concurrency import ForkAware, inherited, within
from conversational.embedders.base import Vectors
from conversational.errors import StorageError, describe
from conversational.indexes.base import Index

logger = logging.getLogger("conversational")
T = TypeVar("T")

CALL_SECONDS = 10.0
_REST_SECONDS = 5.0
# How many records to write, and to read, at a time. Chroma Cloud allows 300 of either.
_EMBEDDED_BATCH, _EMBEDDED_PAGE, _REMOTE_LIMIT = 1000, 20_000, 300
# At Chroma's default of 100 for both, a search can get stuck among many alike messages, and miss the one that differs.
_GRAPH = {"hnsw:space": "ip", "hnsw:construction_ef": 200, "hnsw:search_ef": 400}


class ChromaIndex(Index, ForkAware):
    """`target` is a folder, a URL, a client, or None for a Chroma in this process."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._pid = os.getpid()
        is_embedded = target is None or isinstance(target, Path)
        self._batch = _EMBEDDED_BATCH if is_embedded else _REMOTE_LIMIT
        self.most_results = _EMBEDDED_PAGE if is_embedded else _REMOTE_LIMIT
        self._scratch: str | None = None
        self._client: Any = None
        self._folder_lock: Any = None
        self._resting_until = 0.0
        ForkAware.__init__(self)
        if isinstance(target, Path):
            self._claim(target)

    def _start(self) -> None:
        self._connecting = threading.Lock()
        self._collections: dict[str, Any] = {}
        if os.getpid() != self._pid:
            inherited.append((self._client, self._folder_lock))
            self._client = self._folder_lock = None
            self.usable = isinstance(self._target, str)

    def _claim(self, folder: Path) -> None:
        """Two processes on one embedded folder miss each other's writes, and can damage it. The first one keeps it."""
        import filelock

        self._folder_lock = filelock.FileLock(f"{folder}.lock", mode=0o600, thread_local=False)
        try:
            self._folder_lock.acquire(blocking=False)
        except OSError:
            self.usable, self._folder_lock = False, None
            logger.warning(
                "%s is in use elsewhere, or read-only, so this memory searches exactly instead. No result is missed. "
                "To share one Chroma, run a server and pass its URL as the index.",
                folder,
            )

    def _connect(self) -> Any:
        import chromadb
        from chromadb.config import Settings

        settings = Settings(anonymized_telemetry=False)
        if self._target is None:
            # Not an in-memory client: all of those in a process must have the same settings, the user's too.
            if self._scratch is None:
                self._scratch = tempfile.mkdtemp(prefix="conversational-")
                self._remove_scratch = weakref.finalize(self, _remove_folder, self._scratch, self._pid)
            return chromadb.PersistentClient(self._scratch, settings)
        if isinstance(self._target, Path):
            self._target.mkdir(0o700, exist_ok=True)
            return chromadb.PersistentClient(self._target, settings)
        if isinstance(self._target, str):
            url = urlsplit(self._target)
            secure = url.scheme == "https"
            return chromadb.HttpClient(self._target, url.port or (443 if secure else 8000), secure, settings=settings)
        return self._target

    def _call(self, space: str, work: Callable[[Any], T]) -> T:
        """Chroma's clients have no timeout. After one has hung, calls fail at once for a while."""
        if time.monotonic() < self._resting_until:
            raise StorageError("Chroma did not answer in time. Check that it is running.")
        import chromadb  # noqa: F401  Importing it takes seconds, which are not the server's fault.

        def attempt() -> T:
            with self._connecting:
                if self._client is None:
                    self._client = self._connect()
                if (collection := self._collections.get(space)) is None:
                    collection = self._collections[space] = self._client.get_or_create_collection(
                        f"conversational-{space}", metadata=_GRAPH, embedding_function=None
                    )
            return work(collection)

        try:
            return within(CALL_SECONDS, attempt)
        except Exception as error:  # Chroma raises its own errors, those of its HTTP client, and plain ValueError.
            if isinstance(error, TimeoutError):
                self._resting_until = time.monotonic() + _REST_SECONDS
                self._connecting = threading.Lock()
            else:
                self._disconnect()
            raise StorageError(f"Chroma failed with {describe(error)}. Check that it is running.") from None

    def _disconnect(self) -> None:
        client, self._client, self._collections = self._client, None, {}
        if client is not None and client is not self._target:
            with suppress(Exception):
                within(CALL_SECONDS, client.close)

    def held(self, space: str, session_ids: Sequence[str]) -> set[int]:
        where = _in_sessions(session_ids)
        ids: list[str] = []
        while True:
            get = methodcaller("get", where=where, include=[], limit=self.most_results, offset=len(ids))
            page = self._call(space, get)["ids"]
            ids += page
            if len(page) < self.most_results:
                return set(_seqs(ids))

    def add(self, space: str, vectors: Mapping[tuple[str, int], Vectors]) -> None:
        keys = [(*key, number) for key, passages in vectors.items() for number in range(len(passages))]
        matrix = np.concatenate(list(vectors.values()))
        for start in range(0, len(keys), self._batch):
            batch = {
                "ids": [f"{seq}:{number}" for _, seq, number in keys[start : start + self._batch]],
                "metadatas": [
                    {"session": _digest(name), "seq": seq} for name, seq, _ in keys[start : start + self._batch]
                ],
                "embeddings": matrix[start : start + self._batch],
            }
            self._call(space, methodcaller("upsert", **batch))

    def remove(self, space: str, seqs: Collection[int]) -> None:
        listed = list(seqs)
        for start in range(0, len(listed), self._batch):
            where = {"seq": {"$in": listed[start : start + self._batch]}}
            self._call(space, methodcaller("delete", where=where))

    def nearest(self, space: str, session_ids: Sequence[str], vector: Vectors, count: int) -> list[int]:
        query = {"query_embeddings": [vector], "n_results": count, "where": _in_sessions(session_ids), "include": []}
        return _seqs(self._call(space, methodcaller("query", **query))["ids"][0])

    def drop(self, space: str) -> None:
        self._call(space, lambda collection: self._client.delete_collection(collection.name))
        self._collections.pop(space, None)

    def close(self) -> None:
        self._disconnect()
        if self._folder_lock is not None:
            self._folder_lock.release()
        if self._scratch:
            self._remove_scratch()


def _remove_folder(folder: str, pid: int) -> None:
    if os.getpid() == pid:  # A forked child leaves it to its parent.
        shutil.rmtree(folder, ignore_errors=True)


def _digest(session_id: str) -> str:
    """Chroma keeps deleted metadata on disk, and a session's id may be someone's address."""
    return hashlib.sha256(session_id.encode()).hexdigest()[:32]


def _in_sessions(session_ids: Sequence[str]) -> dict[str, Any]:
    digests = [_digest(session_id) for session_id in session_ids]
    return {"session": digests[0] if len(digests) == 1 else {"$in": digests}}


def _seqs(ids: Sequence[str]) -> list[int]:
    return [int(name.partition(":")[0]) for name in ids]
