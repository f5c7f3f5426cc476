"""What is derived from a message, once, in order to recall it; and the bytes in which that is stored.

An item is a piece of a message that can be recalled: a passage, a user's sentence, or a tool call. It has a span, term
hashes, traits and a vector, and no text. The hashes give words away, so these bytes are erased as text is.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Callable, Sequence
from enum import IntFlag
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conversational.calls import ARROW, OWN_TOOLS, Call, answered_call, is_action, readable_piece, searched_text
from conversational.credentials import CARD, KEY, PASSWORD, PIN, find_secrets, kind_asked_for
from conversational.digests import number_for, wording_of
from conversational.inputs import storable
from conversational.messages import annotations_of
from conversational.recall.branches import parse_branch
from conversational.recall.columns import Vectors
from conversational.recall.languages import ARTICLES, FIRST_PERSON, QUESTION_MARKS, STOP_WORDS
from conversational.recall.passages import Span, data_spans, is_search_result, passage_spans
from conversational.recall.sentences import sentence_spans
from conversational.recall.terms import hashed, language_of, terms_of, words_of
from conversational.recall.window import FORK_MARK
from conversational.recall.wording import has_name, intent_of, traits_of
from conversational.records import ACTION, UNREADABLE, Record

# It stands for all that decides these bytes. What another version has stored is derived again.
VERSION = 1

LANGUAGES = list(STOP_WORDS)
# The last two are actions: a tool's result, and what `remember_tools` has kept.
USER, ASSISTANT, OTHER, DAMAGED, RESULT, KEPT = range(6)
_ROLES = {"user": USER, "assistant": ASSISTANT, UNREADABLE: DAMAGED, "tool": RESULT, ACTION: KEPT}
_SEARCHED_ROLES = ("user", "assistant", "system", "tool", ACTION)
SECRET_KINDS = ("", PASSWORD, KEY, PIN, CARD)
# Keys of `tag_of` that no metadata can have.
SECRET_TAG, PRIVATE_TAG = "\0secret", "\0private"
# Longer than this, a passage is neither a pleasantry nor a bare question.
_SHORT_CHARS = 120
_DIGIT = re.compile(r"\d")
# A word with a digit names something, unless it is a date, a time, or a short number with or without its unit.
_CODE = re.compile(r"(?<![\w.:-])(?=[A-Za-z_-]{0,40}\d)[A-Za-z\d][\w-]{2,63}(?![\w-]|[.:]\d)", re.ASCII)
_MEASURE = re.compile(r"\d{4}-\d\d.*|\d{1,2}-.*|(?:19|20)\d\d|\d{1,3}[A-Za-z]*|\d+00|[A-Za-z]+\d")
_MOST_CODES = 16
# The log-odds of a passage that is not a sentence, and those from which a trait is certain enough to act on.
_UNJUDGED, _SURELY = -8.0, 1.0


class Flag(IntFlag):
    """What an item is. A message of one sentence has one item, which is both a passage and a sentence."""

    PASSAGE = 1
    SENTENCE = 2
    FIRST_PERSON = 4
    # It ends with a question mark; and it does nothing but ask.
    QUESTION = 8
    ASKS = 16
    # These are the `Traits` of the same names.
    POLITE = 32
    BACK = 64
    PLAY = 128
    STOP = 256
    SUPPOSE = 512
    # It has a number; has a name; opens with "the".
    NUMBER = 1024
    NAME = 2048
    DEFINITE = 4096
    # It asks to go on from last time.
    RESUME = 8192
    # It is a tool call, or a part of a long one. These follow a message's passages.
    CALL = 16384


# Four counts say how much follows: `ITEM`s, terms, tags, and then a float16 vector for each item, if `dimensions`.
MESSAGE = np.dtype([
    ("checksum", "<u4"), ("items", "<u4"), ("terms", "<u4"), ("tags", "<u4"), ("dimensions", "<u4"),
    ("at", "<f8"), ("offset", "<i4"), ("role", "u1"), ("language", "u1"),
    # Hashes of its role and text, of its id, and of the first and last words of its speaker's name, or 0.
    ("wording", "<u8"), ("id", "<u8"), ("name", "<u4"), ("surname", "<u4"), ("is_capitalised", "?"),
    # Hashes of its turn's id, and of `answered_call` if it is an action.
    ("turn_id", "<u4"), ("answers", "<u4"),
    # Whether it holds a credential; and which of `SECRET_KINDS` it asks for.
    ("has_secret", "?"), ("asks_for", "u1"),
    # Its place in a checkpointed thread. The depth is 0 if it has none.
    ("thread", "<u4"), ("turn", "<u4"), ("depth", "<i4"), ("branch", "S56"),
])  # fmt: skip
ITEM = np.dtype([
    ("start", "<i4"), ("end", "<i4"), ("terms", "<u2"), ("flags", "<u2"),
    # A hash of the set of its terms; and for a call, one of its id.
    ("content", "<u4"), ("call", "<u4"),
    # So many of its terms, which come first, are codes by which an action names something.
    ("codes", "u1"),
    ("lasting", "<f2"), ("always", "<f2"), ("change", "<f2"),
])  # fmt: skip
_SIZES = struct.Struct("<5I")


class Analysis(NamedTuple):
    """One message's packed form, in its parts. The passages come first among its items."""

    message: bytes
    items: bytes
    terms: bytes
    tags: bytes
    vectors: bytes = b""

    @property
    def is_embedded(self) -> bool:
        return bool(self.vectors) or not self.items

    @property
    def wording(self) -> int:
        return int(np.frombuffer(self.message, MESSAGE)["wording"][0])

    def spans(self, flag: Flag = Flag.PASSAGE | Flag.SENTENCE | Flag.CALL) -> list[Span]:
        items = np.frombuffer(self.items, ITEM)[["start", "end", "flags"]].tolist()
        return [(start, end) for start, end, flags in items if flags & flag]

    def with_vectors(self, vectors: Vectors) -> Analysis:
        return self._replace(vectors=vectors.astype("<f2").tobytes())

    def matrix(self) -> NDArray[Any]:
        return np.frombuffer(self.vectors, "<f2").reshape(len(self.items) // ITEM.itemsize, -1)

    def pack(self) -> bytes:
        items = len(self.items) // ITEM.itemsize
        sizes = items, len(self.terms) // 4, len(self.tags) // 8, len(self.vectors) // (2 * max(items, 1))
        body = b"".join([struct.pack("<4I", *sizes), self.message[_SIZES.size :], *self[1:]])
        return struct.pack("<I", zlib.crc32(body)) + body

    @classmethod
    def unpack(cls, data: bytes) -> Analysis | None:
        """None if it is damaged."""
        if not is_intact(data):
            return None
        ends = _ends(*_SIZES.unpack_from(data)[1:4])
        return cls(*(data[start:end] for start, end in pairwise([0, *ends, len(data)])))


class Unpacked(NamedTuple):
    """The parts of many packed analyses, each end to end."""

    messages: NDArray[Any]
    items: NDArray[Any]
    terms: NDArray[Any]
    tags: NDArray[Any]
    vectors: NDArray[Any]

    @classmethod
    def of(cls, packed: Sequence[bytes]) -> Unpacked:
        messages = np.frombuffer(b"".join([data[: MESSAGE.itemsize] for data in packed]), MESSAGE)
        _, *ends = _ends(*(messages[name].astype(np.intp) for name in ("items", "terms", "tags")))
        bounds = [[MESSAGE.itemsize] * len(packed), *(end.tolist() for end in ends), [None] * len(packed)]
        parts = [b"".join([data[a:b] for data, a, b in zip(packed, *pair, strict=True)]) for pair in pairwise(bounds)]
        types: list[np.dtype[Any]] = [ITEM, np.dtype("<u4"), np.dtype("<u8"), np.dtype("<f2")]
        return cls(messages, *(np.frombuffer(part, dtype) for part, dtype in zip(parts, types, strict=True)))


def is_intact(data: bytes) -> bool:
    return len(data) >= MESSAGE.itemsize and zlib.crc32(data[4:]) == int.from_bytes(data[:4], "little")


def _ends(items: Any, terms: Any, tags: Any) -> list[Any]:
    """Where a packed analysis's message, items, terms and tags end."""
    return list(accumulate([MESSAGE.itemsize, items * ITEM.itemsize, 4 * terms, 8 * tags]))


def analyse(record: Record, sentences: Sequence[Span] | None = None) -> Analysis:
    """All but the vectors. With `sentences`, it has those, and the passages of formats 1 and 2."""
    text, calls = searched_text(record)
    kinds, secrets = _spans_of(record, text, calls, sentences), find_secrets(text)
    pieces = [readable_piece(record, text[slice(*span)]) for span in kinds]
    words = [words_of(piece) for piece in pieces]
    language = language_of(word for own in words[:2] for word in own)
    items, terms = [], []
    for ((start, end), kind), piece, own_words in zip(kinds.items(), pieces, words, strict=True):
        is_data = is_action(record) or kind is Flag.CALL
        codes = _codes_in(piece) if is_data else []
        if kind is Flag.CALL and not codes:  # Such a call is followed up by making it again.
            codes = [f"#{storable(piece)}"]
        own_terms = hashed([*codes, *terms_of(own_words, language)])
        flags, *log_odds = (kind, *[_UNJUDGED] * 3) if is_data else _judged(piece, own_words, kind)
        if any(start < secret.end and secret.start < end for secret in secrets):
            log_odds = [_UNJUDGED] * 3  # Masked, it would say nothing.
        call = hash_of(next((call.id for call in calls if call.start <= start < call.end), ""))
        items.append((start, end, len(own_terms), flags, sum(set(own_terms)) & 0xFFFFFFFF, call, len(codes), *log_odds))
        terms += own_terms

    annotations = annotations_of(record)
    branch = None if record.role == ACTION else parse_branch(record.branch)  # What was done is never abandoned.
    tags = [tag_of(key, value) for key, value in (annotations.metadata or {}).items()]
    tags += [tag_of(SECRET_TAG, text[secret.start : secret.end]) for secret in secrets[:_MOST_CODES]]
    tags += [tag_of(PRIVATE_TAG, True)] * annotations.is_private
    name = record.name if record.name and not is_action(record) else ""
    name_hashes = hashed(words_of(name)) or [0]
    message = (
        0, len(items), len(terms), len(tags), 0,
        record.at, annotations.offset, _ROLES.get(record.role, OTHER), LANGUAGES.index(language),
        wording_of(record.role, record.text), number_for(record.id.partition(FORK_MARK)[0]),
        name_hashes[0], name_hashes[-1], not name[:1].islower(),
        hash_of(record.turn_id), hash_of(answered_call(record)) if is_action(record) else 0,
        bool(secrets), SECRET_KINDS.index(kind_asked_for(record.text) if record.role == "assistant" else ""),
        *((*hashed([branch.root, branch.key]), branch.depth, record.branch.encode()) if branch else (0, 0, 0, b"")),
    )  # fmt: skip
    arrays = np.array([message], MESSAGE), np.array(items, ITEM), np.array(terms, "<u4"), np.array(tags, "<u8")
    return Analysis(*(array.tobytes() for array in arrays))


def texts_to_embed(record: Record, analysis: Analysis, redact: Callable[[str], str] = str) -> list[str]:
    text, calls = searched_text(record)[0], analysis.spans(Flag.CALL)
    prefix = f"{record.name}: " if record.name else ""
    pieces = {span: readable_piece(record, text[slice(*span)]) for span in analysis.spans()}
    return [redact(piece if span in calls else prefix + piece) or "-" for span, piece in pieces.items()]


def hash_of(name: str) -> int:
    return hashed([storable(name)])[0]


def _codes_in(text: str) -> list[str]:
    codes = dict.fromkeys(f"#{code.lower()}" for code in _CODE.findall(text) if not _MEASURE.fullmatch(code))
    return list(codes)[:_MOST_CODES]


def tag_of(key: str, value: object) -> int:
    """What stands for one entry of a turn's metadata. As in `where`, 1.0 is 1, and True is not."""
    return number_for(ascii((key, int(value) if isinstance(value, float) and value.is_integer() else value)))


def _spans_of(record: Record, text: str, calls: Sequence[Call], sentences: Sequence[Span] | None) -> dict[Span, Flag]:
    if record.role not in _SEARCHED_ROLES or is_search_result(record.role, text):
        return {}
    of_calls = {span: Flag.CALL for call in calls for span in data_spans(text, call.start, call.end)}
    start = calls[0].end + len(ARROW) if calls and record.role == ACTION else 0
    if not record.text[start:].strip() or (is_action(record) and record.name in OWN_TOOLS):
        return of_calls
    passages = (
        data_spans(text, start, len(text)) if is_action(record) and sentences is None else passage_spans(record.text)
    )
    spans = dict.fromkeys(passages, Flag.PASSAGE) | of_calls
    if sentences is None:
        sentences = sentence_spans(record.text) if record.role == "user" else []
    if len(spans) == 1 and [end - start for start, end in sentences] == [len(record.text.strip())]:
        return dict.fromkeys(spans, Flag.PASSAGE | Flag.SENTENCE)
    for span in sentences:
        spans[span] = spans.get(span, Flag(0)) | Flag.SENTENCE
    return spans


def _judged(text: str, words: Sequence[str], kind: Flag) -> tuple[int, float, float, float]:
    """An item's flags, and the log-odds that it lasts, always holds, and announces a change."""
    is_sentence, is_short = Flag.SENTENCE in kind, len(text) <= _SHORT_CHARS
    is_question = text.rstrip().endswith(QUESTION_MARKS)
    shown = {Flag.FIRST_PERSON: not FIRST_PERSON.isdisjoint(words), Flag.QUESTION: is_question}
    shown[Flag.NUMBER] = _DIGIT.search(text) is not None
    shown |= {Flag.NAME: has_name(text), Flag.DEFINITE: not ARTICLES.isdisjoint(words[:1])}
    judged = _UNJUDGED, _UNJUDGED, _UNJUDGED
    if is_sentence or is_short:
        traits = traits_of(text, words)
        shown[Flag.POLITE] = (
            is_short and (traits.polite > 0 or not words) and traits.lasting < 0 and not shown[Flag.NUMBER]
        )
        shown[Flag.ASKS] = traits.asks > (-_SURELY if is_question else _SURELY) and traits.lasting < 0
    if is_sentence and is_short and Flag.PASSAGE in kind:
        shown[Flag.RESUME] = intent_of(text, words).resume > 0.5
    if is_sentence:
        judged = traits.lasting, traits.always, traits.change
        shown |= {Flag.BACK: traits.back > 0, Flag.PLAY: traits.play > max(0, traits.suppose)}
        shown |= {Flag.STOP: traits.stop > 0, Flag.SUPPOSE: traits.suppose > 0}
    return int(kind) | sum(int(flag) for flag, is_shown in shown.items() if is_shown), *judged
