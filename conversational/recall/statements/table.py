"""One scope's statements as arrays, and how each is judged."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Column, Rows, Scores, Vectors
from conversational.recall.passages import is_whole_text
from conversational.recall.statements.cues import read_cues
from conversational.recall.statements.judge import ESSENTIAL, FIRST_TOPIC, LASTING, Judge
from conversational.recall.statements.sentences import statement_spans
from conversational.recall.statements.topics import TOPICS
from conversational.recall.terms import terms_in
from conversational.records import Record

_TRAITS = {
    "seq": np.int64,
    "at": np.float64,
    "start": np.int32,
    "end": np.int32,
    # Which of its record's vectors is its own. Counted from the end if negative.
    "vector_row": np.int32,
    "wording": np.int64,
    "lasting_by_words": np.float32,
    "essential_by_words": np.float32,
    "announces_change": np.bool_,
    "is_fragment": np.bool_,
    "has_vector": np.bool_,
}
# An answer, a correction or a remark that needs the message before it.
_FRAGMENT = re.compile(
    r"\W*(?:yes|yeah|yep|no|nope|sorry|actually|ok|okay|agreed|he|she|they|it|its|his|her|their|that|those|mine|"
    r"went|going|the (?:first|second|third|last))\b",
    re.I,
)
_FRAGMENT_TERMS = 3
# How the words and the vector add up to the log-odds that a statement lasts.
_WORDS_BESIDE_A_VECTOR, _VECTOR = 0.7, 4.0


class Statements:
    """A row is one statement, in the order in which they were added. Its vector follows when it has been made."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        # The rows of each record that still lacks its statements' vectors.
        self.pending: dict[int, range] = {}
        self._columns = {name: Column(dtype) for name, dtype in _TRAITS.items()}
        self._columns["named_topics"] = Column(np.float32, len(TOPICS))
        self._columns["judged"] = Column(np.float32, FIRST_TOPIC + len(TOPICS))
        self.terms: list[frozenset[str]] = []
        self._rows_by_term: dict[str, list[int]] = {}
        # Rises when rows move, or are judged anew.
        self.arrangement = 0
        self._vectors = Column(np.float32, 0)
        self._judge: Judge | None = None
        self._weigh()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, trait: str) -> NDArray[Any]:
        return self._columns[trait].values

    @property
    def nbytes(self) -> int:
        columns = [*self._columns.values(), self._vectors]
        return sum(column.nbytes for column in columns) + 1200 * len(self)

    @property
    def vectors(self) -> Vectors:
        return self._vectors.values

    @property
    def judge(self) -> Judge | None:
        return self._judge

    def text(self, row: int) -> str:
        return self.records[row].text[self["start"][row] : self["end"][row]]

    def add(self, records: Sequence[Record], *, whole: bool = False) -> None:
        """With `whole`, each record is one statement as it stands."""
        traits = []
        for record in records:
            spans = [(0, len(record.text.strip()))] if whole else statement_spans(record)
            if spans:
                self.pending[record.seq] = range(len(self), len(self) + len(spans))
            for number, (start, end) in enumerate(spans):
                text = record.text[start:end]
                own_terms = terms_in(text)
                cues = read_cues(text, own_terms)
                vector_row = 0 if is_whole_text(record, spans) else number - len(spans)
                is_fragment = number == 0 and (len(own_terms) <= _FRAGMENT_TERMS or bool(_FRAGMENT.match(text)))
                traits.append((
                    record.seq, record.at, start, end, vector_row, hash((record.name, text.lower().strip(".! "))),
                    cues.lasting, cues.essential, cues.announces_change, is_fragment, False,
                    cues.topics, [0.0] * (FIRST_TOPIC + len(TOPICS)),
                ))  # fmt: skip
                self.terms.append(frozenset(map(sys.intern, own_terms)))
                self.records.append(record)
        if traits:
            for column, values in zip(self._columns.values(), zip(*traits, strict=True), strict=True):
                column.extend(values)
            self._index_terms(len(self) - len(traits))
            self._vectors.extend(np.zeros((len(traits), self.vectors.shape[1]), np.float32))
            self._weigh()

    def remove(self, seqs: Collection[int]) -> None:
        kept = ~np.isin(self["seq"], list(seqs))
        if kept.all():
            return
        for column in (*self._columns.values(), self._vectors):
            column.keep(kept)
        self.records, self.terms = list(compress(self.records, kept)), list(compress(self.terms, kept))
        self._rows_by_term = {}
        self._index_terms(0)
        self.arrangement += 1
        self._list_pending()
        self._weigh()

    def clear_vectors(self, dimensions: int) -> None:
        self._vectors = Column(np.float32, dimensions)
        self._vectors.extend(np.zeros((len(self), dimensions), np.float32))
        self["has_vector"][:] = False
        self._judge = None
        self.arrangement += 1
        self._list_pending()
        self._weigh()

    def take_vectors(self, vectors: Mapping[int, Vectors], passages: Mapping[int, int]) -> None:
        """Given records' stored vectors, and how many of them are their passages'. Incomplete ones stay pending."""
        taken: list[int] = []
        for seq in vectors.keys() & self.pending.keys():
            rows = self.pending[seq]
            own = 0 if self["vector_row"][rows[0]] == 0 else len(rows)
            if len(vectors[seq]) == passages[seq] + own:
                self.vectors[rows.start : rows.stop] = vectors[seq][-len(rows) :]
                taken += self.pending.pop(seq)
        if taken:
            self["has_vector"][taken] = True
            self._judge_rows(np.array(taken))

    def use_judge(self, judge: Judge | None) -> None:
        if judge is not self._judge:
            self._judge = judge
            self.arrangement += 1
            self._judge_rows(self["has_vector"].nonzero()[0])

    def rarity_of_shared(self, terms: Mapping[str, float]) -> Scores:
        """For each statement, the summed rarity of those of the weighted terms that it has. A unique term gives 1."""
        shares = np.zeros(len(self), np.float32)
        for term, weight in terms.items():
            if rows := self._rows_by_term.get(term):
                shares[rows] += weight * math.log1p((len(self) + 20) / len(rows)) / math.log(len(self) + 21)
        return shares

    def _index_terms(self, first_row: int) -> None:
        for row in range(first_row, len(self)):
            for term in self.terms[row]:
                self._rows_by_term.setdefault(term, []).append(row)

    def _list_pending(self) -> None:
        self.pending = {}
        for row in (~self["has_vector"]).nonzero()[0].tolist():
            seq = self.records[row].seq
            self.pending[seq] = range(self.pending[seq].start if seq in self.pending else row, row + 1)

    def _judge_rows(self, rows: Rows) -> None:
        if self._judge and len(rows):
            self["judged"][rows] = self._judge.of_statements(self.vectors[rows])
        self._weigh()

    def _weigh(self) -> None:
        """Combine what the words and the vectors say. Where there is no vector or no judge, the words decide."""
        trust = self["has_vector"] * np.float32(self._judge.trust if self._judge else 0)
        judged, by_words = self["judged"], self["lasting_by_words"]
        by_vector = _WORDS_BESIDE_A_VECTOR * by_words + _VECTOR * (judged[:, LASTING] - 0.5)
        # In log-odds.
        self.lasting: Scores = trust * by_vector + (1 - trust) * by_words
        # From 0 to 1, for each statement and topic.
        named = self["named_topics"] * (0.7 - 0.35 * trust[:, None])
        self.topics: Scores = np.minimum(named + 1.5 * trust[:, None] * judged[:, FIRST_TOPIC:], 1)
        # From 0 to 1: whether it matters in every conversation.
        essential = 1 / (1 + np.exp(-self["essential_by_words"]))
        self.essential: Scores = essential * (1 - trust / 2) + trust / 2 * judged[:, ESSENTIAL]
