"""Which embedder made the stored vectors, and reading and writing them under its name."""

from __future__ import annotations

import base64
import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from uuid import uuid4

import numpy as np

from conversational.backends.base import VectorStorage
from conversational.embedders.base import Embedder, Vectors
from conversational.errors import EmbedderMismatchError

# Stands for how text is cut into passages and how their vectors are packed. Vectors of another layout are recomputed.
LAYOUT = 1
BATCH = 500

_PROBE = "On Tuesday 4 March, the quick brown fox asked where the library was."
_SAME_MODEL_COSINE = 0.99


@dataclass(frozen=True)
class Space:
    """`probe` is the vector of a fixed sentence, for an embedder that its name does not identify."""

    id: str
    embedder: str
    dimensions: int
    probe: str | None

    @property
    def name(self) -> str:
        return f"{self.id}-{LAYOUT}"

    def dumps(self) -> str:
        return json.dumps(asdict(self))


@functools.lru_cache(16)
def _parsed(text: str) -> Space:
    return Space(**json.loads(text))


class Spaces:
    def __init__(self, storage: VectorStorage, embedder: Embedder) -> None:
        self.storage, self.embedder = storage, embedder
        self.current: Space | None = None
        self._probe: Vectors | None = None

    def stored(self, key: str = "embedder") -> Space | None:
        text = self.storage.setting(key)
        return _parsed(text) if text else None

    def confirm(self) -> Space | None:
        """The stored space, once it is known to be this embedder's; None if there are no vectors yet."""
        space = self.stored()
        if space is not None and space != self.current:
            if not self.is_mine(space):
                raise self._mismatch(space)
            self.current = space
        return space

    def require(self, dimensions: int) -> Space:
        """The space for vectors of this size, recorded if they are the first."""
        if self.current is None and self.confirm() is None:
            self.storage.setting("embedder", self.describe(dimensions).dumps())
            self.confirm()
        assert self.current is not None
        if self.current.dimensions != dimensions:
            raise self._mismatch(self.current)
        return self.current

    def describe(self, dimensions: int) -> Space:
        probe = None if self.embedder.named_exactly else base64.b64encode(pack(self.probe())).decode()
        return Space(uuid4().hex[:12], self.embedder.name, dimensions, probe)

    def probe(self) -> Vectors:
        if self._probe is None:
            self._probe = self.embedder.embed([_PROBE])[0]
        return self._probe

    def is_symmetric(self) -> bool:
        if self.embedder.symmetric is None:
            as_query = self.embedder.embed([_PROBE], query=True)[0]
            self.embedder.symmetric = as_query.shape == self.probe().shape and float(as_query @ self.probe()) > 0.9999
        return self.embedder.symmetric

    def is_mine(self, space: Space) -> bool:
        if space.probe is None:
            return space.embedder == self.embedder.name
        theirs = np.frombuffer(base64.b64decode(space.probe), "<f4")
        return theirs.shape == self.probe().shape and float(theirs @ self.probe()) > _SAME_MODEL_COSINE

    def _mismatch(self, space: Space) -> EmbedderMismatchError:
        return EmbedderMismatchError(
            f"This memory's vectors were made by {space.embedder} ({space.dimensions} dimensions), and "
            f"{self.embedder.name} is a different model. Open it with that embedder, or call memory.reindex() "
            "(or run `conversational reindex`) to switch. No text is lost either way."
        )

    def read(self, space: Space, seqs: Sequence[int]) -> dict[int, Vectors]:
        vectors: dict[int, Vectors] = {}
        for start in range(0, len(seqs), BATCH):
            for seq, data in self.storage.read_vectors(space.name, seqs[start : start + BATCH]).items():
                if len(data) % (4 * space.dimensions) == 0:  # A damaged one counts as missing, and is recomputed.
                    vectors[seq] = np.frombuffer(data, "<f4").reshape(-1, space.dimensions)
        return vectors

    def write(self, space: Space, vectors: Mapping[int, Vectors]) -> None:
        self.storage.write_vectors(space.name, {seq: pack(passages) for seq, passages in vectors.items()})


def pack(vectors: Vectors) -> bytes:
    return vectors.astype("<f4", copy=False).tobytes()


class VectorShelf(VectorStorage):
    """Holds the vectors of a backend that keeps none, and drops the oldest beyond `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._vectors: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._bytes = 0
        self._settings: dict[str, str] = {}

    def read_vectors(self, space: str, seqs: Sequence[int]) -> dict[int, bytes]:
        return {seq: data for seq in seqs if (data := self._vectors.get((space, seq)))}

    def write_vectors(self, space: str, vectors: Mapping[int, bytes]) -> None:
        with self._lock:
            for seq, data in vectors.items():
                self._bytes += len(data) - len(self._vectors.pop((space, seq), b""))
                self._vectors[space, seq] = data
            while self._bytes > self._max_bytes:
                self._bytes -= len(self._vectors.popitem(last=False)[1])

    def setting(self, key: str, default: str | None = None) -> str | None:
        return self._settings.get(key) if default is None else self._settings.setdefault(key, default)

    def set_setting(self, key: str, value: str) -> None:
        self._settings[key] = value
