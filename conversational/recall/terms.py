"""Words to search terms: folded, stemmed, and cut up where a script has no spaces."""

from __future__ import annotations

import re
import threading
import unicodedata
from collections.abc import Sequence

import Stemmer


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


STOP_WORDS = word_set(
    """a about after again all also am an and any are as at be because been before being both but by can could d did
    do does doing don down during each for from had has have having he her here hers him his how i if in into is it its
    just ll m me more most my no nor not of off on once only or other our out over own re s same she should so some such
    t than that the their them then there these they this those through to too under until up us ve very was we were
    what when where which while who whom why will with would you your yours
    и в во на с со у я ты вы он она мы что как где это не мои моя мое меня мне а но по к о
    的 了 我 你 是 吗 呢 什 么 什么 の は が を に で と か す ま て た"""
)

_ACKNOWLEDGING = STOP_WORDS | word_set(
    """ok okay noted understood sure fine great good cool nice perfect thanks thank got yes welcome
    telling letting know sharing remember keep mind"""
)

_PLEASANT = _ACKNOWLEDGING | word_set(
    """hi hello hey hiya morning afternoon evening night bye goodbye later see ya cheers ta thx ty k kk yep yeah yup
    nope lol haha hahaha hmm oh ah wow ugh please pls sorry much lot really awesome brilliant lovely excellent amazing
    helpful helps help sounds makes sense right alright done sorted works worked appreciate idea maybe well hope day"""
)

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

_stemmers = threading.local()  # A stemmer is not safe to share between threads.


def words_of(text: str) -> list[str]:
    """Lower-case words without accents. A run of an unspaced script becomes its pairs of characters."""
    if "++" in text or "#" in text:
        text = _SIGNED_NAME.sub(lambda found: found[1] + _SIGNS[found[2]], text)
    if text.isascii():
        return text.encode().lower().translate(_ASCII_SPACES).decode().split()
    folded = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    folded = unicodedata.normalize("NFC", folded).translate(_LETTERS)
    words, position = [], 0
    for run in _UNSPACED_RUN.finditer(folded):
        words += _WORD.findall(folded, position, run.start())
        words += [run[0][start : start + 2] for start in range(max(1, len(run[0]) - 1))]
        words += _HAN.findall(run[0]) if len(run[0]) > 1 else ()
        position = run.end()
    return words + _WORD.findall(folded, position)


def terms_of(word: str) -> tuple[str, ...]:
    """No term for a stop word; one stem for most; and for a code such as `zx481`, the whole and its parts."""
    if word in STOP_WORDS:
        return ()
    if len(word) > _MAX_WORD_CHARS:
        return (word[:_MAX_WORD_CHARS],)
    if not word.isalpha():
        parts = _CODE_PARTS.findall(word) if any(map(str.isdigit, word)) else []
        return (word,) if parts in ([], [word]) else (*parts, word)
    language = "russian" if "\u0400" <= word[0] <= "\u04ff" else "english"
    if not hasattr(_stemmers, language):
        setattr(_stemmers, language, Stemmer.Stemmer(language, 0))
    return (getattr(_stemmers, language).stemWord(word),)


def terms_in(text: str) -> list[str]:
    return [term for word in words_of(text) for term in terms_of(word)]


def is_pleasantry(words: Sequence[str]) -> bool:
    """A greeting, thanks or a reaction, with nothing else in it."""
    return _PLEASANT.issuperset(words)


def is_unspaced(text: str) -> bool:
    return _UNSPACED_RUN.search(text) is not None
