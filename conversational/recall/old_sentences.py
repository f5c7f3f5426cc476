"""The sentences that storage format 2 has vectors for. This is frozen, so that none of them is embedded again."""

from __future__ import annotations

import re

from conversational.recall.languages import STOP_WORDS, word_set
from conversational.recall.passages import Span
from conversational.recall.sentences import at_both_ends, own_sentences
from conversational.recall.terms import words_of

_SENTENCE = re.compile(r"\S.*?(?:(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs|\.g|\.e))(?<!Mrs)[.!?](?=\s)|[。！？]+|$)", re.M)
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
_TELLS_IN_A_QUESTION = re.compile(
    r"\b(?:(?:remember|note|know|given|considering) that|since|because|as|given|seeing as|now that) (?:i|we|my|our)\b"
    r"|\bas an? \w+|\b(?:i|we)(?:'m|’m|m| am|'re| are|'ve|ve| have| live| work| can'?t| don'?t| hate| love| prefer)\b"
    r".*[,;:—–]|[,;:—–] ?(?:i|we)(?:'m|’m|m| am|'re| are|'ve|ve| have)\b|^my \w+(?: \w+)? is .*,"
    r"|\bfor my (?:\d+|\w+)[ -]year[ -]old",
    re.I,
)
_EXCLAIMS = re.compile(r"(?:i|we)\W[^?]{1,15}", re.I)
_LEANS_BACK = re.compile(r"\W*(?:he|she|they|it|its|his|her|their|that|this|those|these|so|which|both)\b", re.I)
_PLEASANT = STOP_WORDS["en"] | word_set(
    """и в во на с со у я ты вы он она мы что как где это не мои моя мое меня мне а но по к о 的 了 我 你 是 吗 呢 什 么
    什么 の は が を に で と か す ま て た
    ok okay noted understood sure fine great good cool nice perfect thanks thank got
    yes welcome telling letting know sharing remember keep mind hi hello hey hiya morning afternoon evening night bye
    goodbye later see ya cheers ta thx ty k kk yep yeah yup nope lol haha hahaha hmm oh ah wow ugh please pls sorry much
    lot really awesome brilliant lovely excellent amazing helpful helps help sounds makes sense right alright done
    sorted works worked appreciate idea maybe well hope day"""
)


def old_sentence_spans(text: str) -> list[Span]:
    spans: list[Span] = []
    for start, end in own_sentences(text, _SENTENCE):
        if _is_statement(text[start:end]) or _EXCLAIMS.fullmatch(text[start:end]):
            if spans and _belong_together(text, spans[-1], (start, end)):
                start = spans.pop()[0]
            spans.append((start, end))
    return at_both_ends([span for span in spans if not _PLEASANT.issuperset(words_of(text[slice(*span)]))])


def _is_statement(sentence: str) -> bool:
    asks = sentence.rstrip().endswith(("?", "？")) or _ASKS.match(sentence)
    if asks and not _TELLS_IN_A_QUESTION.search(sentence):
        return False
    return not _SUPPOSED.search(sentence) and not _PLEASANT.issuperset(words_of(sentence))


def _belong_together(text: str, first: Span, second: Span) -> bool:
    if text[first[1] : second[0]] not in ("", " ", "  "):
        return False
    length = second[1] - first[0]
    if _LEANS_BACK.match(text, *second):
        return length <= 300
    return length <= 150 and min(first[1] - first[0], second[1] - second[0]) < 45
