"""One scope's messages as arrays: their terms, their traits and their neighbours.

Terms are kept as one flat sequence, so appending and deleting are array operations, and word order is there for
phrases. A sorted index covers all but the latest of them, which are scanned.
"""

from __future__ import annotations

import re
import time
from array import array
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conversational.clock import SITTING_GAP_SECONDS
from conversational.messages import annotations_of
from conversational.recall.columns import Column, Rows
from conversational.recall.passages import is_searchable, passage_spans
from conversational.recall.terms import terms_of, word_set, words_of
from conversational.records import Record

# How many messages on each side count as a message's context.
REACH = 3
_UNINDEXED_TOKENS = 30_000
_FIRST_PERSON = word_set("i my me we our")
_STATEMENT_END = re.compile(r"[.!。！](?:\s|$)|\n")
_CORRECTS = re.compile(
    r"\W*((oh|oops|sorry|no|wait)\W+)*"
    r"(actually|correction|(?<=sorry )no|(?<=sorry, )no|i meant|scratch that|(make|change) (that|it)|"
    r"my (mistake|bad)|no\W+wait|wait\W+no)\b",
    re.IGNORECASE,
)
# How a reply opens when the user has told it news, or something to keep in mind.
_TAKES_NOTE = re.compile(
    r"\b(?:congrat|noted|understood|in mind|i['’]?ll remember|from now on|good to know|letting me know|nice to meet|"
    r"welcome to|happy birthday|condolences)"
)
_MAX_QUESTION_CHARS = 100
_PASSAGES_BETWEEN_PAUSES = 24

_TRAITS = {
    "seq": np.int64,
    "at": np.float64,
    "offset": np.int32,
    "session": np.int32,
    "name": np.int32,
    "wording": np.int64,
    "length": np.float32,
    "passages": np.int32,
    "by_user": np.bool_,
    "first_person": np.bool_,
    "bare_question": np.bool_,
    "corrects": np.bool_,
    "takes_note": np.bool_,
}


def is_bare_question(text: str) -> bool:
    """A short question with no statement before it, which holds little to recall."""
    if len(text) > _MAX_QUESTION_CHARS or not text.rstrip().endswith(("?", "？")):
        return False
    return _STATEMENT_END.search(text) is None


class _TermIds(dict[str, tuple[int, ...]]):
    def __init__(self, vocabulary: dict[str, int]) -> None:
        self._vocabulary = vocabulary

    def __missing__(self, word: str) -> tuple[int, ...]:
        ids = self[word] = tuple([self._vocabulary.setdefault(term, len(self._vocabulary)) for term in terms_of(word)])
        return ids


class Corpus:
    """A row is a searchable message. Its results depend only on the messages held, not on how they came and went."""

    def __init__(self) -> None:
        # Rises with every change.
        self.version = 0
        self.records: list[Record] = []
        self.vocabulary: dict[str, int] = {}
        self.names: dict[str, int] = {}
        self._sessions: dict[str, int] = {}
        self._columns = {name: Column(dtype) for name, dtype in _TRAITS.items()}
        self._tokens = {"term": Column(np.int32), "row": Column(np.int32), "passage": Column(np.uint16)}
        self._reset_derived()
        self._link()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, trait: str) -> NDArray[Any]:
        return self._columns[trait].values

    @property
    def nbytes(self) -> int:
        columns = [*self._columns.values(), *self._tokens.values()]
        return (
            sum(column.nbytes for column in columns)
            + self._index.nbytes
            + 120 * len(self.vocabulary)
            + 260 * len(self)
            + 4000
        )

    def add(self, records: Sequence[Record]) -> None:
        records = [record for record in records if is_searchable(record)]
        if not records:
            return
        first_row = len(self)
        term_ids = _TermIds(self.vocabulary).__getitem__
        terms = array("i")
        passages: list[tuple[int, int, int]] = []
        traits = []
        for row, record in enumerate(records, first_row):
            spans, start, first_person = passage_spans(record.text), len(terms), False
            for number, (begin, end) in enumerate(spans):
                words = words_of(record.text[begin:end])
                before = len(terms)
                terms.extend(chain.from_iterable(map(term_ids, words)))
                passages.append((row, number, len(terms) - before))
                if len(passages) % _PASSAGES_BETWEEN_PAUSES == 0:
                    time.sleep(0)  # Or another session's turn waits 5 ms each time that it needs the interpreter.
                first_person = first_person or not _FIRST_PERSON.isdisjoint(words)
            named = record.name and record.role != "tool"
            traits.append((
                record.seq,
                record.at,
                annotations_of(record).offset,
                self._sessions.setdefault(record.session_id, len(self._sessions)),
                self.names.setdefault(record.name or "", len(self.names)) if named else -1,
                hash((record.role, record.text)),
                len(terms) - start,
                len(spans),
                record.role == "user",
                first_person,
                is_bare_question(record.text),
                _CORRECTS.match(record.text, 0, 60) is not None,
                record.role == "assistant" and _TAKES_NOTE.search(record.text[:100].lower()) is not None,
            ))  # fmt: skip
        for column, values in zip(self._columns.values(), zip(*traits, strict=True), strict=True):
            column.extend(values)
        rows, numbers, sizes = zip(*passages, strict=True)
        self._tokens["term"].extend(terms)
        self._tokens["row"].extend(np.repeat(rows, sizes))
        self._tokens["passage"].extend(np.repeat(numbers, sizes))
        self.records += records
        self._derive(first_row)
        self._link()

    def remove(self, seqs: Collection[int]) -> None:
        kept = ~np.isin(self["seq"], list(seqs))
        kept_tokens = kept[self._tokens["row"].values]
        for column in self._columns.values():
            column.keep(kept)
        for column in self._tokens.values():
            column.keep(kept_tokens)
        self._tokens["row"].values[:] = (np.cumsum(kept) - 1)[self._tokens["row"].values]
        self.records = [record for record, keep in zip(self.records, kept.tolist(), strict=True) if keep]
        present = set(np.unique(self["name"]).tolist())
        numbers = {old: new for new, old in enumerate(sorted(present - {-1}))}
        if len(numbers) < len(self.names):
            self.names = {name: numbers[old] for name, old in self.names.items() if old in numbers}
            self["name"][:] = [numbers.get(old, -1) for old in self["name"].tolist()]
        self._reset_derived()
        self._derive(0)
        self._link()

    def _reset_derived(self) -> None:
        self.row_of: dict[int, int] = {}
        # Each indexed token as its term and its position in one number, sorted.
        self._index = np.empty(0, np.int64)
        self._latest: dict[int, int] = {}
        self.repeated = Column(np.bool_)

    def _derive(self, first_row: int) -> None:
        """Note the new rows' `seq`s, mark older rows that they repeat, and index the terms if that is due."""
        self.repeated.extend(np.zeros(len(self) - first_row, bool))
        for row, wording in enumerate(self["wording"][first_row:].tolist(), first_row):
            self.row_of[self.records[row].seq] = row
            if wording in self._latest:
                self.repeated.values[self._latest[wording]] = True
            self._latest[wording] = row
        terms = self._tokens["term"].values
        if len(terms) - len(self._index) > _UNINDEXED_TOKENS + len(terms) // 32:
            self._index = np.sort(terms.astype(np.int64) << 32 | np.arange(len(terms)))

    def _link(self) -> None:
        """Lay the sessions end to end on a line, with gaps between them, so that neighbours are a step apart."""
        self.version += 1
        self._by_seq = np.argsort(self["seq"], kind="stable")
        order = self._by_seq[np.argsort(self["session"][self._by_seq], kind="stable")]
        sessions, times = self["session"][order], self["at"][order]
        new_session, new_sitting = np.ones(len(self), bool), np.ones(len(self), bool)
        new_session[1:] = sessions[1:] != sessions[:-1]
        new_sitting[1:] = new_session[1:] | (np.abs(times[1:] - times[:-1]) > SITTING_GAP_SECONDS)
        self.place, self.sitting = np.empty_like(order), np.empty_like(order)
        self.place[order] = np.arange(len(self)) + REACH * np.cumsum(new_session)
        self.sitting[order] = np.cumsum(new_sitting) - 1
        self.row_at = np.full(len(self) + REACH * (int(new_session.sum()) + 1), -1, np.intp)
        self.row_at[self.place] = np.arange(len(self))
        line = np.zeros(len(self.row_at) + 2 * REACH, np.float32)
        line[self.place + REACH] = self["length"]
        self.neighbourhood_length = np.convolve(line, np.ones(2 * REACH + 1, np.float32), "valid")
        self.sitting_length = np.bincount(self.sitting, self["length"])

    def session_ids(self) -> list[str]:
        present = set(np.unique(self["session"]).tolist())
        return [name for name, number in self._sessions.items() if number in present]

    def rows_of(self, seqs: Iterable[int]) -> Rows:
        """In the order given, passing over records that have no row."""
        return np.array([row for row in map(self.row_of.get, seqs) if row is not None], np.intp)

    def rows_at(self, seqs: NDArray[Any]) -> Rows:
        """The rows of an array of `seq`s, all of which have one."""
        rows: Rows = self._by_seq[self["seq"].searchsorted(seqs, sorter=self._by_seq)]
        return rows

    def neighbours(self, rows: Rows, steps: Sequence[int]) -> Rows:
        """The rows so many steps from each of `rows` in its own session, or -1."""
        found: Rows = self.row_at[self.place[rows][:, None] + np.array(steps)]
        return found

    def occurrences(self, terms: Sequence[str]) -> tuple[Rows, Rows, Rows, Rows]:
        """Each use of any of `terms` (at most 255): which one it is, its position, its row and its passage."""
        lookup = np.zeros(len(self.vocabulary), np.uint8)
        for number, term in enumerate(terms, 1):
            if term in self.vocabulary:
                lookup[self.vocabulary[term]] = number
        tokens, indexed = self._tokens["term"].values, len(self._index)
        positions = (lookup.take(tokens[indexed:]) != 0).nonzero()[0] + indexed
        if indexed:
            ids = np.array([self.vocabulary[term] for term in terms if term in self.vocabulary], np.int64)
            spans = self._index.searchsorted(np.stack([ids, ids + 1], axis=1) << 32).tolist()
            positions = np.sort(
                np.concatenate([positions, *(self._index[start:end] for start, end in spans)]) & 0xFFFFFFFF
            )
        rows, passages = (self._tokens[name].values[positions].astype(np.intp) for name in ("row", "passage"))
        return lookup[tokens[positions]].astype(np.intp) - 1, positions, rows, passages
