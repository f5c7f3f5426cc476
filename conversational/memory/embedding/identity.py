"""Which embedder made the stored vectors, and reading and writing them under its name."""

from __future__ import annotations

import base64
import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from uuid import uuid4

import numpy as np

from conversational.backends.base import VectorStorage
from conversational.embedders.base import Embedder, Vectors
from conversational.errors import EmbedderMismatchError, EmbeddingError

# Stands for how text is cut up, and how its vectors are packed. Vectors of another layout are recomputed.
# A record has its passages' vectors and then its statements'. Those that are missing at the end are added.
LAYOUT = 1
BATCH = 500

PROBE = "On Tuesday 4 March, the quick brown fox asked where the library was."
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

    @property
    def probe_vector(self) -> Vectors:
        return np.frombuffer(base64.b64decode(self.probe or ""), "<f4")

    def dumps(self) -> str:
        return json.dumps(asdict(self))


@functools.lru_cache(16)
def _parsed(text: str) -> Space:
    return Space(**json.loads(text))


class Spaces:
    """A space is the set of vectors that one embedder made. This keeps another embedder's out of it."""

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
            if not self.is_mine(space) and not self._is_mine_without_model_files(space):
                raise self._mismatch(space)
            if space.probe is not None and len(space.probe_vector) != space.dimensions:
                # One faulty vector set its size, and nothing of the right size could be stored in it.
                space = self.describe(len(space.probe_vector))
                self.storage.set_setting("embedder", space.dumps())
            self.current = space
        return space

    def require(self, *sizes: int) -> Space:
        """The space for new vectors of these sizes, recorded if they are the first.

        An odd size is checked against the probe's. It takes both to set a space's size, or to dispute it.
        """
        if self.current is None and self.confirm() is None:
            if {*sizes} != {len(self.probe())} and {*sizes} != {len(self.probe(again=True))}:
                raise self._wrong_size()
            self.storage.setting("embedder", self.describe(sizes[0]).dumps())
            self.confirm()
        assert self.current is not None
        if {*sizes} != {self.current.dimensions}:
            if {*sizes} == {len(self.probe(again=True))}:
                raise self._mismatch(self.current)
            raise self._wrong_size()
        return self.current

    def stacked(self, space: Space, vectors: Sequence[Vectors]) -> Vectors:
        if any(len(vector) != space.dimensions for vector in vectors):
            raise self._wrong_size()
        return np.stack(vectors)

    def describe(self, dimensions: int) -> Space:
        probe = None if self.embedder.named_exactly else base64.b64encode(pack(self.probe())).decode()
        return Space(uuid4().hex[:12], self.embedder.name, dimensions, probe)

    def probe(self, *, again: bool = False) -> Vectors:
        if self._probe is None or again:
            self._probe = self.embedder.embed([PROBE])[0]
        return self._probe

    def is_symmetric(self) -> bool:
        if self.embedder.symmetric is None:
            as_query = self.embedder.embed([PROBE], query=True)[0]
            self.embedder.symmetric = as_query.shape == self.probe().shape and float(as_query @ self.probe()) > 0.9999
        return self.embedder.symmetric

    def is_mine(self, space: Space) -> bool:
        if space.probe is None:
            return space.embedder == self.embedder.name
        return _same_model(space.probe_vector, self.probe()) or _same_model(space.probe_vector, self.probe(again=True))

    def _is_mine_without_model_files(self, space: Space) -> bool:
        """Format 1 pooled every local model by the mean, with no prefix. Its vectors go on so until a reindex."""
        if space.probe is None or not self.embedder.use_model_files(False):
            return False
        if self.is_mine(space):
            return True
        self.embedder.use_model_files(True)
        self._probe = None
        return False

    def _wrong_size(self) -> EmbeddingError:
        return EmbeddingError(
            f"The embedder {self.embedder.name} returned a vector of the wrong size. Check its server."
        )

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

    def discard(self, seqs: Collection[int]) -> None:
        """A backend drops the vectors of what is erased or edited. This does so for one that keeps none."""
        if isinstance(self.storage, InProcessVectors) and self.current:
            self.storage.write_vectors(self.current.name, dict.fromkeys(seqs, b""))


def _same_model(first: Vectors, second: Vectors) -> bool:
    return first.shape == second.shape and float(first @ second) > _SAME_MODEL_COSINE


def pack(vectors: Vectors) -> bytes:
    return vectors.astype("<f4", copy=False).tobytes()


class InProcessVectors(VectorStorage):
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
                if data:
                    self._vectors[space, seq] = data
            while self._bytes > self._max_bytes:
                self._bytes -= len(self._vectors.popitem(last=False)[1])

    def setting(self, key: str, default: str | None = None) -> str | None:
        return self._settings.get(key) if default is None else self._settings.setdefault(key, default)

    def set_setting(self, key: str, value: str) -> None:
        self._settings[key] = value
