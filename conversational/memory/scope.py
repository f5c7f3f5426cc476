"""One session's catalog, or all of one user's, and how it is kept in step with the log."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from conversational.backends.store import Revision
from conversational.digests import wording_of
from conversational.memory.keys import ScopeKey
from conversational.memory.shelf import Shelf, Space, label
from conversational.messages import legible, readable
from conversational.recall.catalog import Catalog
from conversational.recall.items import is_intact
from conversational.records import UNREADABLE, Record, Session

if TYPE_CHECKING:
    from conversational.memory.notes.profile import NoteCatalog

# How many analyses are read at a time.
_PAGE = 2000


class Scope:
    """It is changed in place, by whoever holds `lock`. `ScopeCache` hands it out.

    With `uses_vectors` off, those that are stored are passed over. With `holds_all` off, an index has most of them.
    """

    def __init__(self, key: ScopeKey, shelf: Shelf, *, uses_vectors: bool, holds_all: bool) -> None:
        self.key, self._shelf, self._uses_vectors, self._holds_all = key, shelf, uses_vectors, holds_all
        self.lock = threading.RLock()
        self._start_over(None)

    def _start_over(self, space: Space | None) -> None:
        self.space = space
        self.catalog = Catalog(space.dimensions if space and self._uses_vectors else 0, holds_all=self._holds_all)
        # Each session as the catalog has it, and the user's revision then.
        self.summaries: dict[str, Session] = {}
        self._revision: Revision | None = None
        # The records whose analyses are not yet kept, or have no vectors yet; and those of them that lack vectors.
        self.unfinished: dict[int, Record] = {}
        self.unembedded: set[int] = set()
        # Each session's stored notes, as the backend has them; and what has been made of them since they changed.
        self.note_rows: dict[str, dict[str, str]] = {}
        self.notes: NoteCatalog | None = None
        self.note_items: dict[tuple[str, str], bytes] = {}
        # The `seq`s that an outside index is known to have. None until it has been asked.
        self.indexed: set[int] | None = None

    @property
    def nbytes(self) -> int:
        return self.catalog.nbytes + 500 * len(self.summaries) + 1500 * len(self.unfinished)

    def refresh(self, space: Space | None) -> None:
        """Read what has changed in the log. The cost follows the changes, and not the size of the scope."""
        if space != self.space:
            self._start_over(space)
        log = self._shelf.log
        if self.key.user_id:
            changed, is_all, revision = log.changes_since(self.key.user_id, self._revision)
        else:
            changed, is_all, revision = log.sessions(session_id=self.key.session_id), True, None
        now = {summary.session_id: summary for summary in changed}
        known = self.summaries if is_all else {name: self.summaries[name] for name in now if name in self.summaries}
        self._drop([name for name, then in known.items() if name not in now or not _has_only_grown(then, now[name])])
        self._take_up_finished()
        self._load(changed)
        if wrong := [name for name, summary in now.items() if self.summaries[name].messages != summary.messages]:
            self._drop(wrong)  # Some were erased, and more added.
            self._load([now[name] for name in wrong])
        self._revision = revision

    def discard(self, records: Sequence[Record]) -> None:
        """Take out what this process has just erased, so that the next turn need not find that out."""
        self._remove([record.seq for record in records])
        for name in {record.session_id for record in records} & self.summaries.keys():
            seqs = self.catalog.messages["seq"][self.catalog.in_session(name)]
            self.summaries[name] = replace(self.summaries[name], messages=len(seqs), last_seq=int(seqs.max(initial=0)))

    def records(self, rows: Collection[int]) -> dict[int, Record]:
        """The text of these messages, by row. One that has been erased or edited since the refresh is left out."""
        catalog, places = self.catalog, dict[str, list[int]]()
        row_of = {}
        for row in rows:
            session_id, seq = catalog.place_of(row)
            places.setdefault(session_id, []).append(seq)
            row_of[seq] = row
        found = {row_of[record.seq]: record for record in legible(self._shelf.log.fetch(places))} if places else {}
        wordings = catalog.messages["wording"]
        return {row: record for row, record in found.items() if wording_of(record.role, record.text) == wordings[row]}

    def _drop(self, session_ids: Sequence[str]) -> None:
        if session_ids:
            numbers = [self.catalog.session_numbers.get(name, -1) for name in session_ids]
            self._remove(self.catalog.messages["seq"][np.isin(self.catalog.messages["session"], numbers)].tolist())
        for name in session_ids:
            del self.summaries[name]
            self.note_rows.pop(name, None)

    def _remove(self, seqs: Sequence[int]) -> None:
        self.catalog.remove(seqs)
        self.notes = None
        for seq in seqs:
            self.unfinished.pop(seq, None)
        self.unembedded.difference_update(seqs)
        if self.indexed is not None and not self.indexed.isdisjoint(seqs):
            self.indexed = None  # Another process may have erased them, and left them in the index.

    def _take_up_finished(self) -> None:
        embedded = {}
        is_hopeless = self._uses_vectors and not self.space  # There are no vectors yet.
        for seq, analysis in self._shelf.read(self.space, [] if is_hopeless else list(self.unfinished)).items():
            if analysis.wording == wording_of(self.unfinished[seq].role, self.unfinished[seq].text):
                del self.unfinished[seq]
                if seq in self.unembedded:
                    embedded[seq] = analysis.pack()
        if embedded:
            self.unembedded.difference_update(embedded)
            self.catalog.complete(list(embedded), list(embedded.values()))

    def _load(self, summaries: Sequence[Session]) -> None:
        for summary in summaries:
            name, then = summary.session_id, self.summaries.get(summary.session_id)
            if summary.note_writes != (then.note_writes if then else 0):
                self.note_rows[name], self.notes = self._shelf.log.read_notes(name), None
            held = (then.messages, then.last_seq) if then else (0, 0)
            self.summaries[name] = replace(summary, messages=held[0], last_seq=held[1])
        behind = [summary for summary in summaries if summary.last_seq > self.summaries[summary.session_id].last_seq]
        if not len(self.catalog) and self._holds_all:
            self.catalog.vectors.reserve(sum(summary.messages for summary in behind) * 5 // 4)
        for group in _in_pages(behind):
            # Anything later than a summary could be of another user's session of the same id.
            last = {summary.session_id: summary.last_seq for summary in group}
            while last:
                after = {name: self.summaries[name].last_seq for name in last}
                rows = self._shelf.log.derived(after, _PAGE, label(self.space))
                counts = self._add([row for row in rows if row[0] <= last[row[1]]])
                last = {name: last[name] for name, count in counts.items() if count == _PAGE}

    def _add(self, rows: Sequence[tuple[int, str, bytes | None]]) -> Mapping[str, int]:
        """Returns how many each session had among them."""
        packed = {seq: data for seq, _, data in rows if data and is_intact(data)}
        # With no space there are no vectors yet, so what is kept may lack them.
        if len(packed) < len(rows) or (self._uses_vectors and not self.space):
            packed = self._with_drafts(rows, packed if self.space else {})
        session_ids = [session_id for seq, session_id, _ in rows if seq in packed]
        seqs = [seq for seq, _, _ in rows if seq in packed]
        self.catalog.add(seqs, session_ids, [packed[seq] for seq in seqs])
        added = Counter(session_ids)
        for name, last_seq in {session_id: seq for seq, session_id, _ in rows}.items():
            summary = self.summaries[name]
            self.summaries[name] = replace(summary, messages=summary.messages + added[name], last_seq=last_seq)
        return Counter(session_id for _, session_id, _ in rows)

    def _with_drafts(self, rows: Sequence[tuple[int, str, bytes | None]], packed: dict[int, bytes]) -> dict[int, bytes]:
        """What has no analysis yet is analysed here, so that it is found by keyword at once."""
        lacking: dict[str, list[int]] = {}
        for seq, session_id, _ in rows:
            if seq not in packed:
                lacking.setdefault(session_id, []).append(seq)
        records = [readable(record) for record in self._shelf.log.fetch(lacking)]
        for record, draft in zip(records, self._shelf.drafts(self.space, records), strict=True):
            packed[record.seq] = draft.analysis.pack()
            if self._uses_vectors and not draft.analysis.is_embedded:
                self.unembedded.add(record.seq)
            if record.role != UNREADABLE and (record.seq in self.unembedded or not draft.is_kept):
                self.unfinished[record.seq] = record
        return packed


def _has_only_grown(then: Session, now: Session) -> bool:
    """As far as summaries tell. A `seq` only rises, and is never used again."""
    if then.edits != now.edits:
        return False
    is_same = (then.messages, then.last_seq) == (now.messages, now.last_seq)
    return is_same or (then.messages < now.messages and then.last_seq < now.last_seq)


def _in_pages(summaries: Sequence[Session]) -> Iterator[list[Session]]:
    group, messages = list[Session](), 0
    for summary in summaries:
        group.append(summary)
        if (messages := messages + summary.messages) >= _PAGE:
            yield group
            group, messages = [], 0
    if group:
        yield group
