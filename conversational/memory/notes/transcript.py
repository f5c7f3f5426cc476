"""All that one scope has said, with its notes, for taking and listing them."""

from __future__ import annotations

import bisect

from conversational.backends.mirror import Mirror
from conversational.backends.store import Store
from conversational.memory.keys import ScopeKey
from conversational.memory.notes.notebook import Notebook
from conversational.memory.notes.rows import read_rows
from conversational.messages import readable
from conversational.recall.branches import Lineage
from conversational.records import Record


class Transcript:
    """The scope as it was when this was made."""

    def __init__(self, log: Store, mirror: Mirror, key: ScopeKey) -> None:
        summaries = log.sessions(session_id=key.session_id, user_id=key.user_id)
        self.summaries = {summary.session_id: summary for summary in summaries}
        lists = {summary.session_id: list(map(readable, mirror.records(summary))) for summary in summaries}
        self.sessions = {name: records for name, records in lists.items() if records}
        rows = [row for summary in summaries if summary.note_writes for row in read_rows(log, summary.session_id)]
        self.notebook = Notebook(rows, self.find)
        seqs = Lineage(record for records in self.sessions.values() for record in records).abandoned()
        # For each session, the `seq`s on branches that its threads have left behind.
        self.abandoned = {name: [r.seq for r in records if r.seq in seqs] for name, records in lists.items() if seqs}

    def find(self, session_id: str, seq: int) -> Record | None:
        records = self.sessions.get(session_id, [])
        position = bisect.bisect_left(records, seq, key=lambda record: record.seq)
        return records[position] if position < len(records) and records[position].seq == seq else None
