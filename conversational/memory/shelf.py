"""Where analyses are kept: in the store, with their messages, or else in this process."""

from __future__ import annotations

import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from conversational.backends.store import Store, places_of
from conversational.concurrency import ForkAware
from conversational.digests import wording_of
from conversational.errors import StorageError
from conversational.messages import readable
from conversational.recall.columns import Vectors
from conversational.recall.items import VERSION, Analysis, Flag, analyse
from conversational.recall.old_sentences import old_sentence_spans
from conversational.records import Record

BATCH = 500


@dataclass(frozen=True)
class Space:
    """The vectors that one embedder made. `probe` is that of a fixed sentence, if its name does not identify it."""

    id: str
    embedder: str
    dimensions: int
    probe: str | None

    @property
    def name(self) -> str:
        """That of an outside index's collection, and of the plain vectors of formats 1 and 2."""
        return f"{self.id}-1"

    def dumps(self) -> str:
        return json.dumps(asdict(self))


class Draft(NamedTuple):
    """What there is of a record's analysis: all of it, or else the `vectors` of its first items."""

    analysis: Analysis
    vectors: Sequence[Vectors] = ()
    is_kept: bool = False


class Shelf(ForkAware):
    """What the store cannot take, it holds itself, and drops the oldest beyond `max_bytes`."""

    def __init__(self, log: Store, max_bytes: int) -> None:
        self.log, self._max_bytes = log, max_bytes
        self._held: OrderedDict[int, tuple[str, bytes]] = OrderedDict()
        self._nbytes = 0
        self._settings: dict[str, str] = {}
        super().__init__()

    def _start(self) -> None:
        self._lock = threading.Lock()

    def setting(self, key: str, default: str | None = None) -> str | None:
        if self.log.keeps_vectors:
            return self.log.setting(key, default)
        found = self._settings.get(key) or self.log.setting(key)
        return self._settings.setdefault(key, default) if found is None and default is not None else found

    def set_setting(self, key: str, value: str) -> None:
        if self.log.keeps_vectors:
            self.log.set_setting(key, value)
        else:
            self._settings[key] = value

    def space(self, key: str = "embedder") -> Space | None:
        text = self.setting(key)
        return _parsed(text) if text else None

    def read(self, space: Space | None, seqs: Sequence[int]) -> dict[int, Analysis]:
        """A damaged one counts as missing."""
        name = label(space)
        held = {seq: kept[1] for seq in seqs if (kept := self._held.get(seq)) and kept[0] == name}
        found = held | self._stored(name, seqs)
        return {seq: analysis for seq, data in found.items() if (analysis := Analysis.unpack(data))}

    def drafts(self, space: Space | None, records: Sequence[Record]) -> list[Draft]:
        """For each record, what is kept; or else a new analysis, with any vectors that an earlier format has for it."""
        kept = self.read(space, [record.seq for record in records])
        old = self._stored(space.name, [record.seq for record in records if record.seq not in kept]) if space else {}
        drafts = []
        for record in records:
            if record.seq in kept and kept[record.seq].wording == wording_of(record.role, record.text):
                drafts.append(Draft(kept[record.seq], is_kept=True))
            elif space and record.seq in old and len(old[record.seq]) % (4 * space.dimensions) == 0:
                drafts.append(_upgraded(record, np.frombuffer(old[record.seq], "<f4").reshape(-1, space.dimensions)))
            else:
                drafts.append(Draft(analyse(record)))
        return drafts

    def write(self, space: Space | None, analyses: Mapping[Record, Analysis]) -> list[Record]:
        """Returns the records that are still as they were. The others have been erased or edited meanwhile."""
        name, data = label(space), {record.seq: analysis.pack() for record, analysis in analyses.items()}
        if not self.log.keeps_vectors:
            records = _unchanged(analyses, self.log.fetch(places_of(analyses)))
            self._hold(name, {record.seq: data[record.seq] for record in records})
            return records
        try:
            with self.log.holding(places_of(analyses)) as current:
                records = _unchanged(analyses, current)
                self.log.write_vectors(name, {record.seq: data[record.seq] for record in records})
        except StorageError:
            self._hold(name, data)  # They serve this process meanwhile.
            raise
        self.discard(data)
        return records

    def discard(self, seqs: Collection[int]) -> None:
        with self._lock:
            self._nbytes -= sum(len(self._held.pop(seq)[1]) for seq in seqs if seq in self._held)

    def _stored(self, name: str, seqs: Sequence[int]) -> dict[int, bytes]:
        found: dict[int, bytes] = {}
        for start in range(0, len(seqs), BATCH):
            found |= self.log.read_vectors(name, seqs[start : start + BATCH])
        return found

    def _hold(self, name: str, data: Mapping[int, bytes]) -> None:
        with self._lock:
            for seq, packed in data.items():
                self._nbytes += len(packed) - len(self._held.pop(seq, ("", b""))[1])
                self._held[seq] = name, packed
            while self._nbytes > self._max_bytes:
                self._nbytes -= len(self._held.popitem(last=False)[1][1])


def label(space: Space | None) -> str:
    """What the store keeps analyses under. With no space, they have no vectors."""
    return f"{space.id if space else 'words'}-items-{VERSION}"


@functools.lru_cache(16)
def _parsed(text: str) -> Space:
    return Space(**json.loads(text))


def _unchanged(records: Collection[Record], current: Sequence[Record]) -> list[Record]:
    texts = {record.seq: readable(record).text for record in current}
    return [record for record in records if texts.get(record.seq) == record.text]


def _upgraded(record: Record, vectors: Vectors) -> Draft:
    """Format 1 has a vector for each passage, and format 2 then one for each of its own kind of sentences."""
    sentences = old_sentence_spans(record.text) if record.role == "user" else []
    old = analyse(record, sentences)
    if len(old.spans()) == len(vectors):
        return Draft(old.with_vectors(vectors))
    passages = len(old.spans(Flag.PASSAGE))
    if passages + len(sentences) == len(vectors):  # A sentence that is a whole passage had a second vector.
        rows = dict(
            zip([*sentences, *old.spans(Flag.PASSAGE)], [*vectors[passages:], *vectors[:passages]], strict=True)
        )
        return Draft(old.with_vectors(np.stack([rows[span] for span in old.spans()])))
    new = analyse(record)
    if len(new.spans()) == len(vectors) == passages:
        return Draft(new.with_vectors(vectors))
    return Draft(new, list(vectors) if len(vectors) == passages else [])
