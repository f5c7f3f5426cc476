"""Give notes their vectors."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from conversational.backends.store import Store
from conversational.memory.embedding.embedding import Embedding
from conversational.memory.notes.rows import Noted, load_row, read_rows, write_row


def with_vectors(row: Noted, embedding: Embedding) -> Noted:
    """A note that the embedder refuses goes without."""
    if not row.notes:
        return row
    space, texts = embedding.identity.confirm(), [embedding.redact(note.text) for note in row.notes]
    vectors = [made if isinstance(made, np.ndarray) else None for made in embedding.batcher.embed(texts)]
    if sizes := {len(vector) for vector in vectors if vector is not None}:
        space = embedding.identity.require(*sizes)
    packed = ["" if vector is None else base64.b64encode(vector.astype("<f2").tobytes()).decode() for vector in vectors]
    notes = [replace(note, vector=vector) for note, vector in zip(row.notes, packed, strict=True)]
    return replace(row, notes=notes, space=space.id if space else "")


def embed_notes(log: Store, embedding: Embedding, session_ids: Iterable[str]) -> Iterator[None]:
    """Those that lack this embedder's vectors, a row in each step."""
    for name in session_ids:
        for row in read_rows(log, name):
            space = embedding.identity.confirm()
            if isinstance(row, Noted) and row.notes and (space is None or row.space != space.id):
                embedded = with_vectors(row, embedding)
                with log.transaction(log.owner_of(name), name):
                    if (body := log.read_notes(name).get(row.id)) and load_row(name, row.id, body) == row:
                        write_row(log, embedded)
                yield
