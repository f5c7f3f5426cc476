"""Notes in a turn's profile: current facts in the place of their statements, and summaries for stretches of time."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from langchain_core.messages import ChatMessage

from conversational.memory.embedding.identity import Space
from conversational.memory.notes.notebook import Entry, Notebook
from conversational.messages import annotations_of
from conversational.recall.columns import Vectors
from conversational.recall.ranker.query import Query
from conversational.recall.scale import Scale
from conversational.recall.statements.judge import Judge
from conversational.recall.statements.profile import most_wanted
from conversational.recall.statements.relevance import SURELY_LASTING, Relevance
from conversational.recall.statements.table import Statements
from conversational.records import FACT, OLD_FACT, SUMMARY, Hit, Record

_ABOUT_A_WHOLE = re.compile(
    r"\b(?:summar\w+|sum up|recap|overview|so far|story|history|timeline|progress|over (?:time|the)|since|"
    r"every(?:thing|where|one)|all (?:the|my|of)|list|walk me through|changed?|changes|how (?:has|have|did))\b",
    re.IGNORECASE,
)
_RELATED = 0.5
_MOST_SUMMARIES = 12


class NotesInView:
    """The notes that one turn may be shown, measured against its query as statements are."""

    def __init__(self, notebook: Notebook, excluded: Collection[int], query: Query) -> None:
        self._notebook, self._query = notebook, query
        rows = notebook.rows_in_view(excluded, query.clock.present)
        self._replacements = notebook.replacements(rows)
        # The messages that have been noted, and those that a fact speaks for.
        self.covered = {seq for row in rows for seq in row.covers}
        entries = [*(notebook.entries[place] for place in self._replacements), *notebook.erased]
        self.cited = {seq for entry in entries if entry.note.kind == "fact" for seq in entry.note.sources}

    def measure(
        self, text: str, vector: Vectors | None, space: Space | None, judge: Judge | None, scale: Scale
    ) -> None:
        table, entries = self._table(space), self._notebook.entries
        table.use_judge(judge)
        self._is_current, self._is_fact = np.zeros(len(entries), bool), np.zeros(len(entries), bool)
        for place, successor in self._replacements.items():
            self._is_current[place], self._is_fact[place] = successor is None, entries[place].note.kind == "fact"
        # The model has already judged that they last.
        lasting = np.clip(table.lasting + SURELY_LASTING / 2, 1, None)
        self._relevance = Relevance(table, self._is_current & self._is_fact, lasting, scale)
        self._relevance.measure(text, self._query.terms, vector)
        self._is_related = (self._relevance.similarity >= _RELATED) | (self._relevance.keywords >= _RELATED)
        self.is_about_a_whole = _ABOUT_A_WHOLE.search(text) is not None

    def facts(self, best: Sequence[int], tokens: int) -> Iterator[list[Hit]]:
        """Groups, the most wanted first. `best` are the `seq`s of the ranker's best messages, which lend to theirs."""
        entries, ranks = self._notebook.entries, dict(zip(best[::-1], np.linspace(0.3, 1, len(best)), strict=True))
        lent = np.zeros(len(entries), np.float32)
        for place in self._replacements:
            rank = max(ranks.get(seq, 0) for seq in entries[place].note.sources) if self._is_fact[place] else 0
            latest = self._latest_of(place)
            lent[place], lent[latest] = max(lent[place], rank), max(lent[latest], rank)
        if self.is_about_a_whole or not self._query.about_now:  # How things were is asked for too.
            self._relevance.visible = self._is_fact & (
                self._is_current | self._is_related | (self._relevance.topic > 0.4)
            )
        for place in most_wanted(self._relevance, lent, tokens):
            yield [self._hit(member) for member in dict.fromkeys([self._latest_of(place), place])]

    def summaries(self, seqs: Collection[int]) -> list[Hit]:
        """Those of the sittings that have these messages, latest first."""
        wanted, entries = set(seqs), self._notebook.entries
        places = reversed((self._is_current & ~self._is_fact).nonzero()[0].tolist())
        return [self._hit(place) for place in places if not wanted.isdisjoint(entries[place].note.sources)]

    def related_summaries(self) -> list[Hit]:
        places = (self._is_current & ~self._is_fact & self._is_related).nonzero()[0]
        scores = 3 * self._relevance.similarity[places] + self._relevance.keywords[places]
        return [self._hit(place) for place in places[np.argsort(-scores, kind="stable")][:_MOST_SUMMARIES].tolist()]

    def _latest_of(self, place: int) -> int:
        while successor := self._replacements[place]:
            place = self._notebook.place_of[successor.note.id]
        return place

    def _table(self, space: Space | None) -> Statements:
        notebook = self._notebook
        if notebook.table is None or notebook.table[0] != space:
            table = Statements()
            table.add([_as_record(place, entry) for place, entry in enumerate(notebook.entries)], whole=True)
            if space:
                table.clear_vectors(space.dimensions)
                vectors = {
                    place: np.frombuffer(entry.vector, "<f2").astype(np.float32)[None]
                    for place, entry in enumerate(notebook.entries)
                    if entry.row.space == space.id
                }
                table.take_vectors(vectors, dict.fromkeys(vectors, 1))
            notebook.table = space, table
        statements: Statements = notebook.table[1]
        return statements

    def _hit(self, place: int) -> Hit:
        entry = self._notebook.entries[place]
        last = entry.sources[-1]
        return Hit(
            ChatMessage(content=entry.note.text, role="note", id=entry.note.id),
            similarity=float(self._relevance.similarity[place]),
            at=self._query.clock.local(last.at, annotations_of(last).offset),
            session_id=last.session_id,
            reason=(FACT if self._is_current[place] else OLD_FACT) if self._is_fact[place] else SUMMARY,
            _sources=[(record.session_id, record.seq) for record in entry.sources],
        )


def _as_record(place: int, entry: Entry) -> Record:
    return Record(place, "", "", "", entry.sources[-1].at, "user", None, entry.note.text, "", "")
