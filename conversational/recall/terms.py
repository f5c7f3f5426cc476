"""Words to search terms: folded, stemmed in their language, and cut up where a script has no spaces."""

from __future__ import annotations

import re
import threading
import unicodedata
import zlib
from collections.abc import Iterable, Sequence

import Stemmer

from conversational.recall.languages import SCRIPTS, STEMMERS, STOP_WORDS, STOP_WORDS_OF_OTHER_SCRIPTS

ENGLISH = "en"

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul (which has spaces, but glues particles to its words).
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_HAN = re.compile("[\u3400-\u9fff\uac00-\ud7af]")
# Indic vowel signs are not letters to `\w`.
_WORD = re.compile(r"(?:[^\W_]|[\u0900-\u0963\u0966-\u0dff])+")
_ASCII_SPACES = bytes(code if chr(code).isalnum() and code < 128 else 32 for code in range(256))
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u0655]")
_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_CODE_PARTS = re.compile(r"\d+|[^\W\d]{2,}")
_MAX_WORD_CHARS = 64
# Without its sign, "C++" or "F#" would be a mere letter.
_SIGNED_NAME = re.compile(r"\b([A-Za-z])(\+\+|#)")
_SIGNS = {"++": "plusplus", "#": "sharp"}
_LEAST_STOP_WORDS = 2

_stemmers = threading.local()  # A stemmer is not safe to share between threads.


def fold(text: str) -> str:
    """In lower case, and without accents."""
    if text.isascii():
        return text.lower()
    folded = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", folded).translate(_LETTERS)


def words_of(text: str) -> list[str]:
    """Folded words. A run of an unspaced script becomes its pairs of characters."""
    if "++" in text or "#" in text:
        text = _SIGNED_NAME.sub(lambda found: found[1] + _SIGNS[found[2]], text)
    if text.isascii():
        return text.encode().lower().translate(_ASCII_SPACES).decode().split()
    folded, words, position = fold(text), [], 0
    for run in _UNSPACED_RUN.finditer(folded):
        words += _WORD.findall(folded, position, run.start())
        words += [run[0][start : start + 2] for start in range(max(1, len(run[0]) - 1))]
        words += _HAN.findall(run[0]) if len(run[0]) > 1 else ()
        position = run.end()
    return words + _WORD.findall(folded, position)


def language_of(words: Iterable[str]) -> str:
    """The language of the Latin script that has most of these as stop words. In doubt, it is English."""
    distinct = set(words)
    votes = {language: len(distinct & stop_words) for language, stop_words in STOP_WORDS.items()}
    language = max(votes, key=votes.__getitem__)
    return language if votes[language] >= _LEAST_STOP_WORDS else ENGLISH


def is_english(text: str) -> bool:
    """As far as its start shows."""
    words = words_of(text[:400])
    return language_of(words) == ENGLISH and 2 * sum(word[0] >= SCRIPTS[0][0] for word in words) <= len(words)


def languages_by_script(words: Iterable[str]) -> list[str]:
    initials = {word[0] for word in words if not word.isascii()}
    return [name for first, last, names, _ in SCRIPTS if any(first <= c <= last for c in initials) for name in names]


def terms_of(words: Sequence[str], language: str) -> list[str]:
    """No term for a stop word; one stem for most; and for a code such as `zx481`, its parts and the whole."""
    stop_words, stem = STOP_WORDS[language], _stemmer(STEMMERS.get(language, "english")).stemWord
    terms: list[str] = []
    for word in words:
        if word in stop_words or word in STOP_WORDS_OF_OTHER_SCRIPTS:
            continue
        if len(word) > _MAX_WORD_CHARS:
            terms.append(word[:_MAX_WORD_CHARS])
        elif word[0] >= SCRIPTS[0][0]:
            name = next((name for first, last, _, name in SCRIPTS if first <= word[0] <= last), None)
            terms.append(_stemmer(name).stemWord(word) if name else word)
        elif word.isalpha():
            terms.append(stem(word))
        else:
            terms += [part for part in _CODE_PARTS.findall(word) if part != word] + [word]
    return terms


def terms_in(text: str) -> list[str]:
    words = words_of(text)
    return terms_of(words, language_of(words))


def hashed(terms: Iterable[str]) -> list[int]:
    """The same in every process, so that they can be stored."""
    return [zlib.crc32(term.encode()) for term in terms]


def is_unspaced(text: str) -> bool:
    return _UNSPACED_RUN.search(text) is not None


def _stemmer(name: str) -> Stemmer.Stemmer:
    if not hasattr(_stemmers, name):
        setattr(_stemmers, name, Stemmer.Stemmer(name, 0))
    return getattr(_stemmers, name)
