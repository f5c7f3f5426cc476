"""Notes in a turn's profile: current facts in the place of their statements, and summaries for stretches of time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from langchain_core.messages import ChatMessage

from conversational.memory.notes.notebook import Notebook
from conversational.memory.notes.rows import Row
from conversational.memory.scope import Scope
from conversational.recall.catalog import Catalog
from conversational.recall.columns import Mask, best_of
from conversational.recall.items import analyse
from conversational.recall.languages import FORMERLY
from conversational.recall.rank import Asked, Ranking, Reading, rank
from conversational.records import FACT, OLD_FACT, SUMMARY, Hit, Record

_RELATED, _PLAINLY_RELATED = 0.5, 0.55
_MOST_SUMMARIES = 12
_LEAST_TOKENS = 8
# What a fact's score gains from that of the messages that it was made from; and for holding always.
_FROM_SOURCES, _ALWAYS = 0.5, 3.0


class NoteCatalog:
    """A scope's notes as items, for the one scorer. A note's row is its position among the notebook's entries."""

    def __init__(self, scope: Scope) -> None:
        messages = scope.catalog.messages
        times = dict(zip(messages["seq"].tolist(), messages["at"].tolist(), strict=True))

        def find(session_id: str, seq: int) -> Record | None:
            return Record(seq, session_id, "", "", times[seq], "", None, "", "", "") if seq in times else None

        rows = [Row.loads(name, *item) for name, own in scope.note_rows.items() for item in own.items()]
        self.notebook = Notebook(rows, find)
        self.catalog, packed = Catalog(scope.catalog.dimensions), []
        for place, entry in enumerate(self.notebook.entries):
            text = entry.note.text[:800]
            record = Record(place, "", "", "", entry.sources[-1].at, "user", None, text, "", "")
            analysis = analyse(record, [(0, len(text.strip()))])
            if scope.space and entry.row.space == scope.space.id and entry.vector:
                analysis = analysis._replace(vectors=entry.vector * len(analysis.spans()))
            packed.append(analysis.pack())
        self.catalog.add(range(len(packed)), [entry.note.id for entry in self.notebook.entries], packed)


class NotesInView:
    """The notes that one turn may be shown, ranked for its query."""

    def __init__(self, notes: NoteCatalog, excluded: Mask, of_messages: Ranking, asked: Asked | None) -> None:
        notebook = self._notebook = notes.notebook
        self._of_messages = of_messages
        catalog, query = of_messages.catalog, of_messages.query
        seqs: dict[str, list[int]] = {}
        for session_id, seq in sorted(map(catalog.place_of, np.flatnonzero(excluded).tolist())):
            seqs.setdefault(session_id, []).append(seq)
        self._rows = notebook.rows_in_view(seqs, query.clock.present)
        self._replacements = notebook.replacements(self._rows)
        self._is_current, self._is_fact, hidden = np.zeros((3, len(notebook.entries)), bool)
        hidden[:] = True
        for place, successor in self._replacements.items():
            self._is_current[place], self._is_fact[place] = (
                successor is None,
                notebook.entries[place].note.kind == "fact",
            )
            hidden[place] = False

        notes.catalog.use_judge(catalog.judge)
        asked = asked._replace(lent=None) if asked else None
        ranking, first = rank(Reading(notes.catalog, query, hidden), asked), notes.catalog.layout.first_item[:-1]
        self._score = (ranking.score + _ALWAYS * notes.catalog.layout.always)[first]
        self._similarity = ranking.scale.similarity(ranking.meaning.cosine[first])
        self._is_related = (self._similarity >= _RELATED) | (ranking.keywords[first] >= _RELATED / 2)

    @classmethod
    def of(cls, scope: Scope, excluded: Mask, of_messages: Ranking, asked: Asked | None) -> NotesInView | None:
        """None if the scope has no notes."""
        if not any(scope.note_rows.values()):
            return None
        scope.notes = scope.notes or NoteCatalog(scope)
        return cls(scope.notes, excluded, of_messages, asked) if scope.notes.notebook.entries else None

    def spoken_for(self) -> Mask:
        """The items that notes stand for. One that gave no fact still comes if the query is plainly about it."""
        ranking, notebook = self._of_messages, self._notebook
        entries = [*(notebook.entries[place] for place in self._replacements), *notebook.erased]
        cited = [seq for entry in entries if entry.note.kind == "fact" for seq in entry.note.sources]
        covered = [seq for row in self._rows for seq in row.covers]
        is_cited, is_covered = (
            np.isin(ranking.catalog.messages["seq"], seqs)[ranking.catalog.layout.message] for seqs in (cited, covered)
        )
        mask: Mask = is_cited | (is_covered & (ranking.scale.similarity(ranking.meaning.cosine) < _PLAINLY_RELATED))
        return mask

    def facts(self, tokens: int) -> Iterator[list[Hit]]:
        """Groups, the most wanted first. A fact that has been replaced comes only with its successor."""
        ranking, intent = self._of_messages, self._of_messages.query.intent
        of_messages, scores = ranking.catalog.layout.best_by_message(ranking.score), self._score.copy()
        for place in np.flatnonzero(self._is_fact).tolist():
            sources = ranking.catalog.rows_of(self._notebook.entries[place].note.sources)
            scores[place] += _FROM_SOURCES * of_messages[sources].max(initial=0)
            latest = self._latest_of(place)
            scores[latest] = max(scores[latest], scores[place])
        looks_back = intent.whole > 0.25 or bool(ranking.query.periods or FORMERLY.intersection(ranking.query.words))
        is_wanted = self._is_fact & (self._is_current | (self._is_related & looks_back))
        for place in best_of(np.where(is_wanted, scores, -np.inf), tokens // _LEAST_TOKENS).tolist():
            yield [self._hit(member) for member in dict.fromkeys([self._latest_of(place), place])]

    def summaries(self, rows: Sequence[int]) -> list[Hit]:
        """Those of the sittings that have these messages, latest first."""
        wanted, entries = set(self._of_messages.catalog.messages["seq"][list(rows)].tolist()), self._notebook.entries
        places = reversed(np.flatnonzero(self._is_current & ~self._is_fact).tolist())
        return [self._hit(place) for place in places if not wanted.isdisjoint(entries[place].note.sources)]

    def related_summaries(self) -> list[Hit]:
        """For a query about a whole history."""
        is_wanted = self._is_current & ~self._is_fact & self._is_related & (self._of_messages.query.intent.whole > 0.25)
        return [
            self._hit(place) for place in best_of(np.where(is_wanted, self._score, -np.inf), _MOST_SUMMARIES).tolist()
        ]

    def _latest_of(self, place: int) -> int:
        while successor := self._replacements[place]:
            place = self._notebook.place_of[successor.note.id]
        return place

    def _hit(self, place: int) -> Hit:
        entry, catalog = self._notebook.entries[place], self._of_messages.catalog
        last = entry.sources[-1]
        return Hit(
            ChatMessage(content=entry.note.text, role="note", id=entry.note.id),
            similarity=float(self._similarity[place]),
            at=self._of_messages.query.clock.local(
                last.at, int(catalog.messages["offset"][catalog.rows_of([last.seq])[0]])
            ),
            session_id=last.session_id,
            reason=(FACT if self._is_current[place] else OLD_FACT) if self._is_fact[place] else SUMMARY,
            _sources=[(record.session_id, record.seq) for record in entry.sources],
            _score=float(self._score[place]),
        )
