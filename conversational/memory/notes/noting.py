"""Note one scope: plan its batches, and keep each call's result unless what the model read was erased meanwhile."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar
from uuid import uuid4

from conversational.backends.store import Store, places_of
from conversational.concurrency import in_background
from conversational.errors import ConversationalError
from conversational.memory.embedding.embedding import Embedding
from conversational.memory.keys import ScopeKey
from conversational.memory.notes.batches import Batch, unnoted
from conversational.memory.notes.erasure import terms_of
from conversational.memory.notes.linking import Linker
from conversational.memory.notes.model import MODEL_SECONDS, NoteModel, OutageError
from conversational.memory.notes.notebook import Notebook
from conversational.memory.notes.rows import (
    SAME,
    Claim,
    Noted,
    Row,
    SetAside,
    Tombstone,
    load_row,
    ranges_of,
    write_row,
)
from conversational.memory.notes.vectors import with_vectors
from conversational.memory.notes.writing import write_notes
from conversational.memory.policy import Policy
from conversational.messages import readable
from conversational.recall.branches import Lineage
from conversational.recall.scale import Scale
from conversational.recall.secrets import KnownSecrets
from conversational.records import Session

T = TypeVar("T")

# A claim is renewed while the model works. One that lapses was a killed worker's, and another takes it over.
CLAIM_SECONDS, RENEW_SECONDS = 10.0, 3.0
_POLL_SECONDS = 0.1


class Tools(NamedTuple):
    """What all of one memory's scopes are noted with."""

    log: Store
    policy: Policy
    model: NoteModel
    embedding: Embedding | None
    secrets_of: Callable[[ScopeKey], KnownSecrets]
    is_stopped: Callable[[], bool]


class Noter:
    """One thread uses it at a time. Rows are claimed and finished in the transactions that erasure uses too."""

    def __init__(self, tools: Tools, key: ScopeKey) -> None:
        self._tools, self._log, self._key = tools, tools.log, key
        self._linker = Linker(tools.model, tools.policy.redacted)
        # For each session, its rows by id as of a count of `note_writes`; and the `seq`s of its abandoned branches.
        self._rows: dict[str, tuple[int, dict[str, Row]]] = {}
        self._abandoned: dict[str, list[int]] = {}
        self._times: dict[int, float] = {}
        # The scope's credentials, as of the latest plan or later.
        self._secrets: KnownSecrets | None = None

    def sessions(self) -> list[Session]:
        """A session that has found an owner since is noted with that user's others."""
        found = self._log.sessions(session_id=self._key.session_id, user_id=self._key.user_id)
        return [session for session in found if session.user_id == self._key.user_id]

    def plan(self, session: Session, latest: float, *, with_set_aside: bool = False) -> list[Batch]:
        """Oldest first. What another worker has claimed is among them."""
        name, records = session.session_id, list(map(readable, self._log.read(session.session_id)))
        abandoned, self._secrets = Lineage(records).abandoned(), None
        self._abandoned[name] = sorted(abandoned)
        self._times.update((record.seq, record.at) for record in records)
        rows = [row for row in self._rows_of(session).values() if not self._is_open(row, with_set_aside)]
        records = [record for record in self._tools.policy.unexpired(records) if record.seq not in abandoned]
        return list(unnoted(records, {seq for row in rows for seq in row.covers}, latest))

    def has_unlinked(self, session: Session) -> bool:
        return any(isinstance(row, Noted) and not row.is_linked for row in self._rows_of(session).values())

    def is_settled(self, session: Session) -> bool:
        """Whether nothing of its rows is left to be done."""
        return not self.has_unlinked(session) and not any(
            isinstance(row, SetAside) for row in self._rows_of(session).values()
        )

    def note(self, batch: Batch, *, with_set_aside: bool) -> Noted | None:
        """None if another worker has the batch, or it has changed, so that nothing was kept."""
        shown = [*batch.context, *batch.records]
        self._secrets = secrets = self._secrets or self._tools.secrets_of(self._key)
        origin = ranges_of(batch.session_id, (record.seq for record in shown))
        claim = Claim(uuid4().hex, batch.session_id, [record.seq for record in batch.records], origin)
        if not self._take(batch, replace(claim, expires=time.time() + CLAIM_SECONDS), with_set_aside):
            return None
        noted = None
        try:
            write = partial(write_notes, self._tools.model, batch, self._tools.policy.redacted, secrets)
            notes = self._call(write, lambda: self._replace(claim, replace(claim, expires=time.time() + CLAIM_SECONDS)))
            if notes is not None:
                noted = Noted(claim.id, claim.session_id, claim.covers, origin, notes, is_linked=False)
                with suppress(ConversationalError):  # They go by their words until a recall asks for vectors.
                    noted = with_vectors(noted, self._tools.embedding) if self._tools.embedding else noted
                noted.noted_at = time.time()
        finally:
            is_kept = self._replace(claim, noted)
        return noted if is_kept else None

    def set_aside(self, batch: Batch) -> None:
        seqs = [record.seq for record in batch.records]
        self._take(batch, SetAside(uuid4().hex, batch.session_id, seqs, ranges_of(batch.session_id, seqs)), True)

    def link(self, is_due: Callable[[Noted], bool], facts_wanted: int, *, asks: bool = True) -> list[str]:
        """Link about so many facts, of whole rows, and return those rows' ids. Unless it `asks`, they get no links."""
        rows = [row for session in self.sessions() for row in self._rows_of(session).values()]
        due, count = list[Noted](), 0
        for row in rows:
            if isinstance(row, Noted) and not row.is_linked and is_due(row) and count < facts_wanted:
                due.append(row)
                count += len(row.notes)
        if not due:
            return []
        self._learn_times([row for row in rows if isinstance(row, Noted)])
        notebook, ids = Notebook(rows, self._times), {row.id for row in due}
        # A fact that is noted again may have been replaced by one that has itself been replaced since.
        earliest = min((place for place, entry in enumerate(notebook.entries) if entry.row.id in ids), default=0)
        fates = notebook.fates(self._abandoned)
        facts = [notebook.entries[n] for n, fate in fates.items() if not fate or (n > earliest and fate.how != SAME)]
        facts = [entry for entry in facts if entry.note.kind == "fact" and entry.at >= self._tools.policy.oldest()]
        new = [place for place, entry in enumerate(facts) if entry.row.id in ids]
        links = self._call(partial(self._linker.links, facts, new, self._scale()), lambda: True) if new and asks else {}
        for row in due if links is not None else ():
            with self._log.transaction(self._key.user_id, row.session_id):
                if isinstance(now := self._current(row.session_id).get(row.id), Noted):  # It may have lost a note.
                    notes = [replace(note, links=note.links | (links or {}).get(note.id, {})) for note in now.notes]
                    self._write(replace(now, notes=notes, is_linked=True))
        return [row.id for row in due]

    def _scale(self) -> Scale:
        embedding = self._tools.embedding
        space = embedding.identity.current if embedding else None
        return (embedding.calibration.scale(space) if embedding and space else None) or Scale()

    def _learn_times(self, rows: Sequence[Noted]) -> None:
        places: dict[str, set[int]] = {}
        for row in rows:
            for note in row.notes:
                places.setdefault(row.session_id, set()).update(seq for seq in note.sources if seq not in self._times)
        self._times.update((record.seq, record.at) for record in self._log.fetch(places))

    def _is_open(self, row: Row, with_set_aside: bool) -> bool:
        """Whether its messages are still to be noted."""
        if isinstance(row, Claim) or (isinstance(row, SetAside) and with_set_aside):
            return True
        return row.could_hold({row.session_id: self._abandoned.get(row.session_id, [])})

    def _take(self, batch: Batch, new: Row, with_set_aside: bool) -> bool:
        shown, covers = [*batch.context, *batch.records], set(new.covers)
        with self._log.transaction(self._key.user_id, batch.session_id):
            if sorted(map(readable, self._log.fetch(places_of(shown)))) != shown:
                return False
            rivals = [row for row in self._current(batch.session_id).values() if not covers.isdisjoint(row.covers)]
            if any(
                not self._is_open(row, with_set_aside) or getattr(row, "expires", 0) > time.time() for row in rivals
            ):
                return False
            for row in rivals:
                self._write(row, deletes=True)
            self._write(new)
        return True

    def _replace(self, claim: Claim, row: Claim | Noted | None) -> bool:
        """Put a row in the claim's place, or none. False if the claim has been erased, or taken over."""
        with self._log.transaction(self._key.user_id, claim.session_id):
            rows = self._current(claim.session_id)
            if not isinstance(rows.get(claim.id), Claim):
                return False
            if isinstance(row, Noted):
                for tombstone in (other for other in rows.values() if isinstance(other, Tombstone)):
                    row.notes = [n for n in row.notes if not tombstone.stands_for(n.kind, n.sources, terms_of(n.text))]
                row.is_linked = not any(note.kind == "fact" for note in row.notes)
            self._write(row or claim, deletes=row is None)
        return True

    def _call(self, work: Callable[[], T], renew: Callable[[], bool]) -> T | None:
        """None if the claim is lost, or the memory is closed, before the model answers."""
        reply, started = in_background(work), time.monotonic()
        renewed = started
        while not wait([reply], _POLL_SECONDS).done:
            if self._tools.is_stopped():
                return None
            if time.monotonic() - started > MODEL_SECONDS:
                raise OutageError(f"The model for notes did not answer in {MODEL_SECONDS:.0f} s.")
            if time.monotonic() - renewed > RENEW_SECONDS:
                if not renew():
                    return None
                renewed = time.monotonic()
        return reply.result()

    def _current(self, session_id: str) -> dict[str, Row]:
        summary = self._log.summary(session_id)
        return self._rows_of(summary) if summary and summary.user_id == self._key.user_id else {}

    def _rows_of(self, session: Session) -> dict[str, Row]:
        """They are read again only after another's write, so that a long session is not read for each batch."""
        name = session.session_id
        if name not in self._rows or self._rows[name][0] != session.note_writes or not self._still_has(session):
            bodies = self._log.read_notes(name) if session.note_writes else {}
            self._rows[name] = session.note_writes, {key: load_row(name, key, body) for key, body in bodies.items()}
        return self._rows[name][1]

    def _still_has(self, session: Session) -> bool:
        """A session that is forgotten and begun again counts its writes from 0, and has none of its old messages."""
        seqs = [seq for row in list(self._rows[session.session_id][1].values())[-1:] for seq in row.covers[-1:]]
        return not seqs or bool(self._log.fetch({session.session_id: seqs}))

    def _write(self, row: Row, *, deletes: bool = False) -> None:
        writes, rows = self._rows.pop(row.session_id)
        if deletes:
            self._log.write_note(row.session_id, row.id, None)
            rows.pop(row.id, None)
        else:
            write_row(self._log, row)
            rows[row.id] = row
        self._rows[row.session_id] = writes + 1, rows
