"""Find a user's own sentences in their message. A change to what this finds needs a new `items.VERSION`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from conversational.recall.languages import JOINERS, QUESTION_MARKS, UNSPACED_JOINERS
from conversational.recall.passages import Span, passage_spans
from conversational.recall.pastes import without_pastes

MAX_SENTENCES = 24
MAX_SENTENCE_BYTES = 420
# A longer message is mostly pasted. Its writer's own words are at its two ends.
_SCANNED_CHARS = 6000
# A line this short is taken whole, unless it asks something.
_WHOLE_BYTES = 80
# A sentence is run-on if it goes so far without a pause. Its pieces are at least so long.
_RUN_ON_BYTES, _PIECE_BYTES = 200, 70

_NOT_AN_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs|\.g|\.e))(?<!Mrs)"
_SENTENCE = re.compile(rf"\S.*?(?:{_NOT_AN_ABBREVIATION}[.!?؟।](?=\s)|[。！？]+|$)", re.MULTILINE)
_PAUSE = re.compile(r"[,;:、，،—–]")
_JOINER = re.compile(rf"(?<= )(?:{'|'.join(sorted(JOINERS))})(?= )|{'|'.join(UNSPACED_JOINERS)}", re.IGNORECASE)


def sentence_spans(text: str) -> list[Span]:
    """Where they are in the text, in order."""
    spans = [piece for span in own_sentences(text, _SENTENCE) for piece in _pieces(text, *span)]
    is_one_remark = len(text.encode()) <= _WHOLE_BYTES and not any(mark in text for mark in QUESTION_MARKS)
    if len(spans) > 1 and is_one_remark and without_pastes(text).split("\n") == [text]:
        return [(spans[0][0], spans[-1][1])]
    spans = [span for span in spans if any(map(str.isalnum, text[slice(*span)]))]
    return at_both_ends(spans)


def at_both_ends(spans: list[Span]) -> list[Span]:
    return spans if len(spans) <= MAX_SENTENCES else spans[: MAX_SENTENCES // 2] + spans[-MAX_SENTENCES // 2 :]


def own_sentences(text: str, sentence: re.Pattern[str]) -> Iterator[Span]:
    """The matches of `sentence` outside what is pasted, without space at their ends."""
    half, gap = _SCANNED_CHARS // 2, max(0, len(text) - _SCANNED_CHARS)
    scanned = f"{text[: half - 1]}\n{text[-half:]}" if gap else text
    for found in sentence.finditer(without_pastes(scanned)):
        start, end = found.start(), found.start() + len(found[0].rstrip())
        for first, last in passage_spans(scanned[start:end], MAX_SENTENCE_BYTES):
            if not gap or start + last < half - 1:
                yield start + first, start + last
            elif start + first > half:
                yield start + first + gap, start + last + gap


def _pieces(text: str, start: int, end: int) -> Iterator[Span]:
    """Dictation is cut before words such as "and"."""
    sentence = text[start:end]
    if max(len(part.encode()) for part in _PAUSE.split(sentence)) > _RUN_ON_BYTES:
        least = _PIECE_BYTES * len(sentence) // len(sentence.encode())
        for joiner in _JOINER.finditer(text, start + least, end - least):
            if joiner.start() - start >= least:
                yield start, start + len(text[start : joiner.start()].rstrip())
                start = joiner.start()
    yield start, end
