"""What the ranker and the profile have chosen, as the `Hit`s that callers get."""

from __future__ import annotations

from conversational.clock import Clock
from conversational.messages import annotations_of, to_message
from conversational.recall.ranker.ranking import NEXT_TO_A_MATCH, Found
from conversational.recall.statements.profile import Quote
from conversational.recall.tokens import shorten
from conversational.records import STATEMENT, Hit, Record

_PARTNER_CHARS = 300
_USERS_TOKENS, _REPLYS_TOKENS = 110, 45


def as_hit(found: Found, clock: Clock) -> Hit:
    partner = None
    if record := found.partner:
        # A question is at the end of its message, and an answer at the start.
        text = record.text.strip()
        excerpt = text[-_PARTNER_CHARS:] if record.seq < found.record.seq else text[:_PARTNER_CHARS]
        partner = _hit(record, excerpt, NEXT_TO_A_MATCH, clock, found.similarity)
    return _hit(found.record, found.excerpt, found.reason, clock, found.similarity, found.cosine, partner)


def quoted_hit(quote: Quote, clock: Clock) -> Hit:
    partner = quoted_hit(quote.asked, clock) if quote.asked else None
    return _hit(quote.record, quote.text, STATEMENT, clock, quote.similarity, None, partner)


def whole_message(record: Record, reason: str, clock: Clock) -> Hit:
    """A long one is cut to its start and its end."""
    tokens = _USERS_TOKENS if record.role == "user" else _REPLYS_TOKENS
    return _hit(record, shorten(record.text.strip(), tokens), reason, clock, 0.0)


def _hit(
    record: Record,
    excerpt: str,
    reason: str,
    clock: Clock,
    similarity: float,
    cosine: float | None = None,
    partner: Hit | None = None,
) -> Hit:
    annotations = annotations_of(record)
    return Hit(
        message=to_message(record),
        excerpt=excerpt,
        similarity=similarity,
        cosine=cosine,
        at=clock.local(record.at, annotations.offset),
        session_id=record.session_id,
        turn_id=record.turn_id,
        reason=reason,
        partner=partner,
        metadata=dict(annotations.metadata or {}),
        _seq=record.seq,
    )
