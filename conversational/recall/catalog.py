"""One scope's messages and items as arrays. It holds no text, and does no I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Column, Mask, Rows, Table, lengths_of, ranges
from conversational.recall.items import MESSAGE, Flag, Unpacked
from conversational.recall.judge import JUDGED, Judge
from conversational.recall.layout import Layout, is_sampled
from conversational.recall.postings import Postings

_OF_A_MESSAGE = (MESSAGE.names or ())[5:]
# Beside an outside index, the vectors of so many messages are held, and after that those of one in `_SAMPLED`.
_HELD_BESIDE_AN_INDEX, _SAMPLED = 512, 8


class Catalog:
    """Its results depend only on the messages that it holds, and not on how they came and went.

    `messages` has a row for each message, and `items` one for each item, in the order of their messages. An item's
    `vector` is its row in `vectors`, or -1. Unless `holds_all`, most passages' vectors are left to an outside index.
    """

    def __init__(self, dimensions: int, *, holds_all: bool = True) -> None:
        self.dimensions, self._holds_all = dimensions, holds_all
        self.messages = Table(
            {name: MESSAGE[name] for name in _OF_A_MESSAGE}
            | {"seq": np.int64, "session": np.int32, "items": np.intp, "is_embedded": np.bool_}
        )
        self.items = Table(
            {"start": np.int32, "end": np.int32, "terms": np.intp, "flags": np.uint16, "content": np.uint32}
            | {"call": np.uint32, "codes": np.uint8}
            | {"message": np.intp, "vector": np.intp, "length": np.float32}
            | {name: np.float32 for trait in JUDGED for name in (trait, f"{trait} by words")}
        )
        self.tags = Table({"tag": np.uint64, "seq": np.int64})
        self.postings = Postings()
        self.vectors = Column(np.float16, dimensions)
        self.session_ids: list[str] = []
        self.session_numbers: dict[str, int] = {}
        self.judge: Judge | None = None
        # For each session that has a forked thread: its count and last `seq`, and the `seq`s that it then left behind.
        self.abandoned: dict[int, tuple[tuple[int, int], set[int]]] = {}
        self._layout: Layout | None = None

    def __len__(self) -> int:
        return len(self.messages)

    @property
    def nbytes(self) -> int:
        parts = self.messages, self.items, self.tags, self.postings, self.vectors
        return sum(part.nbytes for part in parts) + 100 * (len(self) + len(self.items) + len(self.session_ids)) + 9000

    @property
    def layout(self) -> Layout:
        """What follows from the arrays. A change makes a new one, so it also says whether there has been any."""
        if self._layout is None:
            self._layout = Layout(self.messages, self.items, self.vectors.values)
        return self._layout

    @property
    def last_seq(self) -> int:
        return int(self.messages["seq"].max(initial=0))

    def prepare(self) -> None:
        """Do now what the next query would begin with."""
        self.postings.sort()
        self._layout = self.layout

    def add(self, seqs: Sequence[int], session_ids: Sequence[str], packed: Sequence[bytes]) -> None:
        """For each message, its place in the log and its packed analysis."""
        if not seqs:
            return
        for name in dict.fromkeys(session_ids):
            if self.session_numbers.setdefault(name, len(self.session_ids)) == len(self.session_ids):
                self.session_ids.append(name)
        messages, items, terms, tags, _ = unpacked = Unpacked.of(packed)
        rows, first_item = np.arange(len(seqs)) + len(self), len(self.items)
        sessions = np.array([self.session_numbers[name] for name in session_ids])
        self.messages.extend(messages, seq=np.array(seqs), session=sessions, is_embedded=messages["items"] == 0)
        no_vectors = {"vector": np.full(len(items), -1), "length": np.ones(len(items))}
        by_words = {f"{trait} by words": items[trait] for trait in JUDGED}
        self.items.extend(items, message=rows.repeat(messages["items"]), **no_vectors, **by_words)
        self.tags.extend(tag=tags, seq=self.messages["seq"][rows].repeat(messages["tags"]))
        self.postings.add(terms, items["terms"], first_item)
        self._take_vectors(rows, unpacked)

    def complete(self, seqs: Sequence[int], packed: Sequence[bytes]) -> None:
        """Take the vectors of messages that were added without them."""
        rows, unpacked = self.rows_of(seqs), Unpacked.of(packed)
        if np.array_equal(unpacked.messages["items"], self.messages["items"][rows]):
            self._take_vectors(rows, unpacked)
        else:  # Another process has split one differently.
            session_ids = [self.place_of(row)[0] for row in rows.tolist()]
            self.remove(seqs)
            self.add(seqs, session_ids, packed)

    def remove(self, seqs: Collection[int]) -> None:
        gone = np.fromiter(seqs, np.int64, len(seqs))
        kept = ~np.isin(self.messages["seq"], gone)
        if kept.all():
            return
        kept_items = kept[self.items["message"]]
        kept_vectors = np.ones(len(self.vectors.values) + 1, bool)
        kept_vectors[self.items["vector"][~kept_items]] = False
        self.messages.keep(kept)
        self.items.keep(kept_items)
        self.tags.keep(~np.isin(self.tags["seq"], gone))
        self.postings.keep(kept_items)
        self.vectors.keep(kept_vectors[:-1])
        self.items["message"][:] = (kept.cumsum() - 1)[self.items["message"]]
        self.items["vector"][:] = np.append(kept_vectors[:-1].cumsum() - 1, -1)[self.items["vector"]]
        self._layout = None
        self.abandoned.clear()

    def use_judge(self, judge: Judge | None) -> None:
        if judge is not self.judge:
            self.judge = judge
            self._judge(np.flatnonzero(self.items["vector"] >= 0))

    def rows_of(self, seqs: Iterable[int]) -> Rows:
        """In the order given, passing over those that are not here."""
        wanted, held = np.fromiter(seqs, np.int64), self.messages["seq"]
        if not len(wanted) or not len(held):
            return np.zeros(0, np.intp)
        by_seq = self._layout.by_seq if self._layout else np.argsort(held, kind="stable")
        rows: Rows = by_seq[held.searchsorted(wanted, sorter=by_seq).clip(max=len(held) - 1)]
        found: Rows = rows[held[rows] == wanted]
        return found

    def in_session(self, session_id: str) -> Mask:
        mask: Mask = self.messages["session"] == self.session_numbers.get(session_id, -1)
        return mask

    def place_of(self, row: int) -> tuple[str, int]:
        """A message's session and `seq`."""
        return self.session_ids[self.messages["session"][row]], int(self.messages["seq"][row])

    def terms_of(self, items: range) -> set[int]:
        """The term hashes of a run of items."""
        first_term = self.layout.first_term
        return set(self.postings.terms.values[first_term[items.start] : first_term[items.stop]].tolist())

    def vectors_of(self, items: Rows) -> NDArray[Any]:
        """Zeros for those that are not held."""
        rows = self.items["vector"][items]
        vectors = np.zeros((len(rows), self.dimensions), np.float16)
        vectors[rows >= 0] = self.vectors.values[rows[rows >= 0]]
        return vectors

    def _take_vectors(self, rows: Rows, unpacked: Unpacked) -> None:
        self._layout = None
        rows = rows[unpacked.messages["dimensions"] > 0]
        if not self.dimensions or not len(rows):
            return
        vectors = unpacked.vectors.reshape(-1, self.dimensions)
        items = ranges(self.items["message"].searchsorted(rows), self.messages["items"][rows])
        self.messages["is_embedded"][rows] = True
        self.items["length"][items] = lengths_of(vectors)
        if not self._holds_all:
            messages = self.items["message"][items]
            is_held = (messages < _HELD_BESIDE_AN_INDEX) | is_sampled(self.messages["wording"][messages], _SAMPLED)
            is_held |= self.items["flags"][items] & int(Flag.SENTENCE) > 0
            items, vectors = items[is_held], vectors[is_held]
        self.items["vector"][items] = np.arange(len(items)) + len(self.vectors.values)
        self.vectors.extend(vectors)
        if self.judge:
            self._judge(items)

    def _judge(self, items: Rows) -> None:
        self._layout = None
        items = items[self.items["flags"][items] & int(Flag.SENTENCE) > 0]
        log_odds = np.array([self.items[f"{trait} by words"][items] for trait in JUDGED])
        if self.judge and len(items):
            log_odds = self.judge.log_odds(log_odds, self.vectors.values[self.items["vector"][items]])
        for trait, values in zip(JUDGED, log_odds, strict=True):
            self.items[trait][items] = values
