"""Find the statements in a user's message: their own sentences, less what they pasted, asked or only supposed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from conversational.recall.passages import Span, is_searchable, is_whole_text, passage_spans
from conversational.recall.statements.pastes import without_pastes
from conversational.recall.terms import is_pleasantry, words_of
from conversational.records import Record

# A statement has a stored vector, so a change to what this file finds needs a new `LAYOUT` of vectors.
MAX_STATEMENTS = 24
MAX_STATEMENT_BYTES = 420
# A longer message is mostly pasted. Its writer's own words are at its two ends.
_SCANNED_CHARS = 6000
# A sentence this short is kept with its neighbour, as long as the two stay under `_JOINED_CHARS`.
_FRAGMENT_CHARS = 45
_JOINED_CHARS = 150

_SENTENCE = re.compile(r"\S.*?(?:(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs|\.g|\.e))(?<!Mrs)[.!?]+(?=\s)|[。！？]+|$)", re.M)
_SUPPOSED = re.compile(
    r"\b(?:(?<!i )suppose|supposing|imagine (?:i|that|we|you)|hypothetically|pretend|let'?s say|what if|role-?play|"
    r"if (?:i|we) (?:were|was|had|lived|won|worked|ever)|(?:^|, )say (?:i|we)|in (?:my|the|this) (?:story|novel))\b",
    re.I,
)
_ASKS = re.compile(
    r"\W*(?:(?:and|but|so|also|ok|okay|oh|hey|now|please|pls)\W+)*(?:what'?s?|how|why|where|which|who'?s?|"
    r"when (?:do|does|did|is|was|should|will|can)|is|are|does|(?:can|could|would|will|should|do|did|am|have) "
    r"(?:you|u|i|we|there|they)|tell me|remind me (?:what|where|who|when|how|which))\b",
    re.I,
)
# A question can tell something on the way: "Since I'm diabetic, what can I bake?"
_TELLS_IN_A_QUESTION = re.compile(
    r"\b(?:(?:remember|note|know|given|considering) that|since|because|as|given|seeing as|now that) (?:i|we|my|our)\b"
    r"|\bas an? \w+|\b(?:i|we)(?:'m|’m|m| am|'re| are|'ve|ve| have| live| work| can'?t| don'?t| hate| love| prefer)\b"
    r".*[,;:—–]|[,;:—–] ?(?:i|we)(?:'m|’m|m| am|'re| are|'ve|ve| have)\b|^my \w+(?: \w+)? is .*,"
    r"|\bfor my (?:\d+|\w+)[ -]year[ -]old",
    re.I,
)
_EXCLAIMS = re.compile(r"(?:i|we)\W[^?]{1,15}", re.I)
_LEANS_BACK = re.compile(r"\W*(?:he|she|they|it|its|his|her|their|that|this|those|these|so|which|both)\b", re.I)


def statement_spans(record: Record) -> list[Span]:
    """Where the record's statements are in its text, in order. Only a user's message has any."""
    if record.role != "user":
        return []
    text = record.text
    spans: list[Span] = []
    for start, end in _sentences(text):
        sentence = text[start:end]
        # An exclamation such as "We got it!" says nothing alone, but belongs to the news that follows.
        if not _is_statement(sentence) and not _EXCLAIMS.fullmatch(sentence):
            continue
        if spans and _belong_together(text, spans[-1], (start, end)):
            spans[-1] = (spans[-1][0], end)
        else:
            spans.append((start, end))
    spans = [span for span in spans if not is_pleasantry(words_of(text[slice(*span)]))]
    if len(spans) > MAX_STATEMENTS:
        return spans[: MAX_STATEMENTS // 2] + spans[-MAX_STATEMENTS // 2 :]
    return spans


def embedded_texts(record: Record) -> list[str]:
    """What is embedded for a record: its passages, then its statements, unless its one statement is its one passage."""
    if not is_searchable(record):
        return []
    statements = statement_spans(record)
    spans = passage_spans(record.text) + ([] if is_whole_text(record, statements) else statements)
    prefix = f"{record.name}: " if record.name else ""
    return [prefix + record.text[start:end] for start, end in spans]


def asks(text: str) -> bool:
    """Whether a sentence is a question, with or without its question mark."""
    return text.rstrip().endswith(("?", "？")) or _ASKS.match(text) is not None


def _sentences(text: str) -> Iterator[Span]:
    if len(text) > _SCANNED_CHARS:
        half = _SCANNED_CHARS // 2
        gap = len(text) - _SCANNED_CHARS
        for start, end in _sentences(f"{text[: half - 1]}\n{text[-half:]}"):
            if end < half - 1:
                yield start, end
            elif start > half:
                yield start + gap, end + gap
        return
    for sentence in _SENTENCE.finditer(without_pastes(text)):
        words = sentence[0].rstrip()
        for start, end in passage_spans(words, MAX_STATEMENT_BYTES):
            yield sentence.start() + start, sentence.start() + end


def _is_statement(sentence: str) -> bool:
    if asks(sentence) and not _TELLS_IN_A_QUESTION.search(sentence):
        return False
    return not _SUPPOSED.search(sentence) and not is_pleasantry(words_of(sentence))


def _belong_together(text: str, first: Span, second: Span) -> bool:
    """A fragment, or a sentence that opens with "She" or "That", says too little without the one beside it."""
    if text[first[1] : second[0]] not in ("", " ", "  "):
        return False
    length = second[1] - first[0]
    if _LEANS_BACK.match(text, *second):
        return length <= 2 * _JOINED_CHARS
    return length <= _JOINED_CHARS and min(first[1] - first[0], second[1] - second[0]) < _FRAGMENT_CHARS
