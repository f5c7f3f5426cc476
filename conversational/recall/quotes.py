"""A piece of a message that has been chosen, and the `Hit` that it becomes once its text has been fetched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from conversational.calls import ARROW, readable_piece, searched_text
from conversational.clock import Clock
from conversational.messages import annotations_of, to_message
from conversational.recall.passages import Span
from conversational.recall.secrets import Masker
from conversational.recall.tokens import shorten
from conversational.records import Hit, Record

NEXT_TO_A_MATCH = "next to a match"

_QUESTION_CHARS = 160
_GAP = " […] "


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
    action: ActionParts | None = None


class ActionParts(NamedTuple):
    """What is shown of an action: spans of the message in `call_row`, spans of its own, and later actions."""

    call_row: int
    call: Sequence[Span]
    result: Sequence[Span]
    later: Sequence[Quote] = ()


def rows_of(quotes: Iterable[Quote]) -> Iterator[int]:
    for quote in quotes:
        yield quote.row
        if quote.partner:
            yield quote.partner.row
        if quote.action:
            yield from (quote.action.call_row, *rows_of(quote.action.later))


class Quoter:
    """`records` are by row. A quote whose record is not among them is left out."""

    def __init__(self, records: Mapping[int, Record], clock: Clock, masker: Masker) -> None:
        self._records, self._clock, self._masker = records, clock, masker

    def hits(self, quotes: Iterable[Quote], *, are_matches: bool = False) -> list[Hit]:
        """Only a match for the query may show a credential."""
        return [self._hit(quote, are_matches) for quote in quotes if quote.row in self._records]

    def _hit(self, quote: Quote, is_a_match: bool) -> Hit:
        record = self._records[quote.row]
        if quote.action:
            text = self._action_text(quote.row, quote.action, is_a_match)
        else:
            text = self._masker.piece(quote.row, record.text, quote.span or (0, len(record.text)), is_a_match).strip()
        if quote.is_question:
            text = text[
                max(len(text) - _QUESTION_CHARS, *(text.rfind(mark, 0, -1) + 1 for mark in ".!?。\n")) :
            ].strip()
        annotations = annotations_of(record)
        call = self._records.get(quote.action.call_row) if quote.action else None
        return Hit(
            message=to_message(record),
            excerpt=shorten(text, quote.max_tokens) if quote.max_tokens else text,
            similarity=quote.similarity,
            cosine=quote.cosine,
            at=self._clock.local(record.at, annotations.offset),
            session_id=record.session_id,
            turn_id=record.turn_id,
            reason=quote.reason,
            partner=next(iter(self.hits([quote.partner])), None) if quote.partner else None,
            metadata=dict(annotations.metadata or {}),
            _seq=record.seq,
            _sources=[(call.session_id, call.seq)] if call else (),
            _call_ids=[call.id] if call else (),
            _score=quote.score,
            _start=quote.span[0] if quote.span else 0,
            _is_action=quote.action is not None,
            _later=self.hits(quote.action.later) if quote.action else (),
        )

    def _action_text(self, row: int, parts: ActionParts, is_a_match: bool) -> str:
        record = self._records[row]
        call = self._text(parts.call_row, parts.call, is_a_match) if parts.call_row in self._records else ""
        result = readable_piece(record, self._text(row, parts.result, is_a_match))
        if parts.result and parts.result[-1][1] < len(record.text.rstrip()):
            result += _GAP.rstrip()
        if not call:
            return f"{record.name}: {result}" if record.name else result
        return call + ARROW + result if result else call

    def _text(self, row: int, spans: Sequence[Span], is_a_match: bool) -> str:
        text, joined = searched_text(self._records[row])[0], list(spans[:1])
        for start, end in spans[1:]:
            joined.append((joined.pop()[0] if start <= joined[-1][1] else start, end))
        return _GAP.join(self._masker.piece(row, text, span, is_a_match).strip() for span in joined)
