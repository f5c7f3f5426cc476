"""Notes in a turn's profile. They are items of a catalog of their own, which the one scorer ranks."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence

import numpy as np
from langchain_core.messages import ChatMessage

from conversational.credentials import mask
from conversational.memory.notes.erasure import terms_of
from conversational.memory.notes.notebook import Notebook, latest_saying
from conversational.memory.notes.rows import CHANGED, load_row
from conversational.memory.scope import Scope
from conversational.recall.catalog import Catalog
from conversational.recall.columns import Mask, best_of
from conversational.recall.items import analyse
from conversational.recall.languages import FORMERLY
from conversational.recall.rank import Asked, Ranking, Reading, rank
from conversational.records import FACT, OLD_FACT, STATEMENT, SUMMARY, Hit, Record

_RELATED, _ABOUT_A_WHOLE = 0.5, 0.25
_MOST_SUMMARIES, _BEST_SUMMARIES, _FOR_A_GENERAL_QUESTION = 12, 2, 8
_LEAST_TOKENS = 8
# What a fact's score gains from that of the messages that it was made from.
_FROM_SOURCES = 0.5


class NoteCatalog:
    """A scope's notes as items. A note's row is its position among the notebook's entries."""

    def __init__(self, scope: Scope) -> None:
        messages, space = scope.catalog.messages, scope.space.id if scope.space else None
        rows = [load_row(name, *item) for name, own in scope.note_rows.items() for item in own.items()]
        self.notebook = Notebook(rows, dict(zip(messages["seq"].tolist(), messages["at"].tolist(), strict=True)))
        entries, known, scope.note_items = self.notebook.entries, scope.note_items, {}
        for entry in entries:
            key, text = (entry.note.id, entry.row.space), entry.note.text[:800]
            if key not in known:
                analysis = analyse(
                    Record(0, "", "", "", entry.at, "user", None, text, "", ""), [(0, len(text.strip()))]
                )
                vector = base64.b64decode(entry.note.vector) if entry.row.space == space else b""
                known[key] = analysis._replace(vectors=vector * len(analysis.spans())).pack()
            scope.note_items[key] = known[key]
        self.catalog = Catalog(scope.catalog.dimensions)
        packed = [scope.note_items[entry.note.id, entry.row.space] for entry in entries]
        self.catalog.add(range(len(entries)), [entry.note.id for entry in entries], packed)
        # The sessions that have notes without this embedder's vectors.
        self.unembedded = {entry.row.session_id for entry in entries if space and entry.row.space != space}


class NotesInView:
    """The notes that one turn may be shown, ranked for its query."""

    def __init__(self, notes: NoteCatalog, excluded: Mask, of_messages: Ranking, asked: Asked | None) -> None:
        self._entries, self._tombstones = notes.notebook.entries, notes.notebook.tombstones
        self._of_messages, catalog, query = of_messages, of_messages.catalog, of_messages.query
        seqs: dict[str, list[int]] = {}
        for session_id, seq in sorted(map(catalog.place_of, np.flatnonzero(excluded).tolist())):
            seqs.setdefault(session_id, []).append(seq)
        self._fates = notes.notebook.fates(seqs, query.clock.present)
        self._is_current, self._is_fact, is_in_view = np.zeros((3, len(self._entries)), bool)
        # By a message's `seq`, the facts that cite it.
        self._citing: dict[int, list[int]] = {}
        for place, fate in self._fates.items():
            note = self._entries[place].note
            self._is_current[place], self._is_fact[place], is_in_view[place] = fate is None, note.kind == "fact", True
            for seq in note.sources if note.kind == "fact" else ():
                self._citing.setdefault(seq, []).append(place)

        self._has_secret = notes.catalog.messages["has_secret"]
        notes.catalog.use_judge(catalog.judge)
        asked = asked._replace(lent=None) if asked else None
        ranking, first = rank(Reading(notes.catalog, query, ~is_in_view), asked), notes.catalog.layout.first_item[:-1]
        self._score, self._similarity = ranking.score[first], ranking.scale.similarity(ranking.meaning.cosine[first])
        self._is_related = (self._similarity >= _RELATED) | (ranking.keywords[first] >= _RELATED / 2)

    @classmethod
    def of(cls, scope: Scope, excluded: Mask, of_messages: Ranking, asked: Asked | None) -> NotesInView | None:
        """None if the scope has no notes."""
        if not any(scope.note_rows.values()):
            return None
        scope.notes = scope.notes or NoteCatalog(scope)
        return cls(scope.notes, excluded, of_messages, asked) if scope.notes.notebook.entries else None

    def standing_for(self, statement: Hit) -> list[Hit] | None:
        """The current facts that may be shown in a statement's place, or None unless notes have all its terms."""
        if statement.reason != STATEMENT or statement.message.type != "human":
            return None
        terms = terms_of(statement.excerpt)
        if any(
            t.stands_for("fact", [statement._seq], terms) and terms.intersection(t.erased_terms)
            for t in self._tombstones
        ):
            return []
        shared = {
            place: terms & terms_of(self._entries[place].note.text) for place in self._citing.get(statement._seq, ())
        }
        places, noted = [place for place, own in shared.items() if own], set[int]().union(*shared.values())
        if not places or noted != terms:
            return None
        return [self._hit(place) for place in dict.fromkeys(map(self._current_of, places))]

    def urgent(self, quoted: Sequence[Hit]) -> list[Hit]:
        """The facts that must always hold, and those that have replaced what these hits say."""
        marked = [place for place in self._fates if self._entries[place].note.always]
        always = [place for place in map(self._saying_of, reversed(marked)) if self._is_current[place]]
        cited = [place for hit in quoted for place in self._citing.get(hit._seq, ())]
        later = [self._current_of(place) for place in cited if not self._is_current[self._saying_of(place)]]
        return [self._hit(place) for place in dict.fromkeys([*sorted(always, key=lambda n: -self._score[n]), *later])]

    def facts(self, tokens: int) -> Iterator[list[Hit]]:
        """Groups, the most wanted first. A fact that is no longer so comes only with its successor."""
        ranking, intent = self._of_messages, self._of_messages.query.intent
        of_messages, scores = ranking.catalog.layout.best_by_message(ranking.score), self._score.copy()
        seqs = list(self._citing)
        for seq, score in zip(seqs, of_messages[ranking.catalog.rows_of(seqs)].tolist(), strict=True):
            scores[self._citing[seq]] = np.maximum(
                scores[self._citing[seq]], self._score[self._citing[seq]] + _FROM_SOURCES * score
            )
        is_wanted = self._is_fact & self._is_current
        looks_back = intent.whole > _ABOUT_A_WHOLE or bool(
            ranking.query.periods or FORMERLY.intersection(ranking.query.words)
        )
        for place in np.flatnonzero(self._is_fact & ~self._is_current).tolist():
            current, fate = self._current_of(place), self._fates[place]
            scores[current] = max(scores[current], scores[place])
            is_wanted[place] = looks_back and fate is not None and fate.how == CHANGED
        count = _FOR_A_GENERAL_QUESTION if intent.general > 0.5 else tokens // _LEAST_TOKENS
        for place in best_of(np.where(is_wanted, scores, -np.inf), count).tolist():
            yield [self._hit(member) for member in dict.fromkeys([self._current_of(place), place])]

    def summaries(self, rows: Sequence[int]) -> list[Hit]:
        """Those of the batches that have these messages, latest first."""
        wanted = set(self._of_messages.catalog.messages["seq"][list(rows)].tolist())
        places = reversed(np.flatnonzero(self._is_current & ~self._is_fact).tolist())
        return [self._hit(place) for place in places if not wanted.isdisjoint(self._entries[place].note.sources)]

    def related_summaries(self) -> list[Hit]:
        """Many for a query about a whole history, and the best for one about a time or the assistant's words."""
        query = self._of_messages.query
        is_wanted, scores = self._is_current & ~self._is_fact, self._score
        if query.intent.whole > _ABOUT_A_WHOLE:
            count, is_wanted = _MOST_SUMMARIES, is_wanted & self._is_related
        else:
            count = _BEST_SUMMARIES if query.periods or query.intent.assistant + query.intent.resume > 0.5 else 0
        return [self._hit(place) for place in best_of(np.where(is_wanted, scores, -np.inf), count).tolist()]

    def _saying_of(self, place: int) -> int:
        return latest_saying(self._fates, place)

    def _current_of(self, place: int) -> int:
        while fate := self._fates[place]:
            place = fate.successor
        return place

    def _hit(self, place: int) -> Hit:
        entry, catalog = self._entries[place], self._of_messages.catalog
        offset = catalog.messages["offset"][catalog.rows_of([max(entry.note.sources)])[0]]
        fate, text = self._fates[place], entry.note.text
        return Hit(
            ChatMessage(content=text, role="note", id=entry.note.id),
            excerpt=mask(text) if self._has_secret[place] else text,
            similarity=float(self._similarity[place]),
            at=self._of_messages.query.clock.local(entry.at, int(offset)),
            session_id=entry.row.session_id,
            reason=(OLD_FACT if fate else FACT) if self._is_fact[place] else SUMMARY,
            _sources=[(entry.row.session_id, seq) for seq in entry.note.sources],
            _score=float(self._score[place]),
        )
