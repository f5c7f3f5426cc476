"""How much each statement bears on a query."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Scores, Vectors
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.scale import Scale
from conversational.recall.statements.links import Links
from conversational.recall.statements.table import Statements
from conversational.recall.statements.topics import topics_named

# These weights were chosen on the lives of benchmarks/answerable.py, without the held-out one.
_SIMILARITY, _INFERENCE, _TOPIC, _KEYWORDS, _LASTING = 7.5, 16.0, 4.5, 2.5, 0.7
# Log-odds beyond this tell little more.
SURELY_LASTING = 3.0
_TAKEN_NOTE_OF = 1.5
_NEED_BY_WORDS_BESIDE_A_VECTOR, _NEED_BY_VECTOR = 0.25, 1.5
_MAY_LAST = -1.0


class Relevance:
    """The measures of every statement against one query. `visible` marks those that may be shown.

    `lasting` is in log-odds.
    """

    def __init__(self, statements: Statements, visible: NDArray[np.bool_], lasting: Scores, scale: Scale) -> None:
        self.statements, self.visible, self.lasting, self._scale = statements, visible, lasting, scale

    def measure(self, text: str, terms: Mapping[str, float], vector: Vectors | None) -> None:
        statements = self.statements
        self.keywords = statements.rarity_of_shared(terms)
        self.cosine: Scores = np.zeros(len(statements), np.float32)
        # Above 0 for a statement of the kind that such a query depends on.
        self.inference: Scores = np.zeros(len(statements), np.float32)
        needs = np.array(topics_named(text, list(terms)), np.float32)
        if vector is not None and len(statements) and statements.vectors.shape[1] == len(vector):
            self.cosine = np.vecdot(statements.vectors, vector)
            if judge := statements.judge:
                needs *= 1 - (1 - _NEED_BY_WORDS_BESIDE_A_VECTOR) * judge.trust
                needs = np.minimum(needs + _NEED_BY_VECTOR * judge.trust * judge.topics_needed(vector), 1)
                inferred = np.vecdot(statements.vectors, judge.facts_needed(vector))
                if (known := statements["has_vector"]).any():
                    self.inference = judge.trust * (inferred - inferred[known].mean()) * known
        self.similarity = self._scale.similarity(self.cosine)
        # From 0 to 1: whether the statement is on a topic that the query's answer depends on.
        self.topic: Scores = (statements.topics * needs).max(axis=1)
        self.lasts: Scores = 1 / (1 + np.exp(-self.lasting))
        self.score: Scores = (
            _SIMILARITY * self.similarity
            + _INFERENCE * self.inference
            + _TOPIC * self.topic
            + _KEYWORDS * np.minimum(self.keywords, 1.5)
            + _LASTING * np.minimum(self.lasting, SURELY_LASTING)
        )


class MessageRelevance(Relevance):
    """That of the statements in a corpus's messages, of which those marked `hidden` may not be shown."""

    def __init__(
        self, corpus: Corpus, statements: Statements, links: Links, hidden: NDArray[np.bool_], scale: Scale
    ) -> None:
        self.hidden, self._links = hidden, links
        # The row in the corpus of each statement's message.
        self.messages = corpus.rows_at(statements["seq"])
        # A reply such as "Congratulations!" shows what terse words do not.
        replies = corpus.neighbours(self.messages, (1,))[:, 0]
        lasting = statements.lasting + _TAKEN_NOTE_OF * (corpus["takes_note"][replies] & (replies >= 0))
        super().__init__(statements, ~hidden[self.messages], lasting, scale)

    def updates(self, rows: Sequence[int]) -> dict[int, list[int]]:
        """For each row, the later statements that may have changed it."""
        return self._links.of(rows, self.visible & (self.lasting > _MAY_LAST), self._scale) if rows else {}
