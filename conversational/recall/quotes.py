"""A piece of a message that has been chosen, and the `Hit` that it becomes once its text has been fetched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from conversational.clock import Clock
from conversational.messages import annotations_of, to_message
from conversational.recall.passages import Span
from conversational.recall.tokens import shorten
from conversational.records import Hit, Record

NEXT_TO_A_MATCH = "next to a match"

_QUESTION_CHARS = 160


class Quote(NamedTuple):
    """`row` is its message's in the catalog. With no `span` it is the whole text."""

    row: int
    reason: str
    span: Span | None = None
    # A longer text is cut to its start and its end.
    max_tokens: int | None = None
    # Whether to keep only the span's last sentence.
    is_question: bool = False
    similarity: float = 0.0
    cosine: float | None = None
    score: float | None = None
    partner: Quote | None = None


def rows_of(quotes: Iterable[Quote]) -> Iterator[int]:
    for quote in quotes:
        yield quote.row
        if quote.partner:
            yield quote.partner.row


def as_hits(quotes: Iterable[Quote], records: Mapping[int, Record], clock: Clock) -> list[Hit]:
    """`records` are by row. A quote whose record is not among them is left out."""
    return [_as_hit(quote, records, clock) for quote in quotes if quote.row in records]


def _as_hit(quote: Quote, records: Mapping[int, Record], clock: Clock) -> Hit:
    record = records[quote.row]
    text = (record.text[slice(*quote.span)] if quote.span else record.text).strip()
    if quote.is_question:
        text = text[max(len(text) - _QUESTION_CHARS, *(text.rfind(mark, 0, -1) + 1 for mark in ".!?。\n")) :].strip()
    annotations = annotations_of(record)
    return Hit(
        message=to_message(record),
        excerpt=shorten(text, quote.max_tokens) if quote.max_tokens else text,
        similarity=quote.similarity,
        cosine=quote.cosine,
        at=clock.local(record.at, annotations.offset),
        session_id=record.session_id,
        turn_id=record.turn_id,
        reason=quote.reason,
        partner=_as_hit(quote.partner, records, clock) if quote.partner and quote.partner.row in records else None,
        metadata=dict(annotations.metadata or {}),
        _seq=record.seq,
        _score=quote.score,
    )
