"""Tell when the assistant only repeated what the user had said."""

from __future__ import annotations

import re

import numpy as np

from conversational.recall.ranker.corpus import Corpus
from conversational.recall.ranker.query import TALK
from conversational.recall.statements.sentences import asks
from conversational.recall.terms import is_pleasantry, terms_in, terms_of, words_of

_MAX_TERMS = 30
_SEEKS_ADVICE = re.compile(r"\b(?:should|could|can i|how (?:do|can|to)|suggest|recommend)\b", re.I)
_ABOUT_ONESELF = re.compile(r"\b(?:i|my|we|our|me)\b", re.I)
# How much of a reply, by rarity, must come from one earlier message. Less will do if the user asked about themselves.
_SHARE, _SHARE_IF_ASKED = 0.6, 0.3


def source_of_echo(corpus: Corpus, row: int) -> int | None:
    """The row of the user's message that this one repeats, if it is the assistant's and adds little to it."""
    record = corpus.records[row]
    before = int(corpus.row_at[corpus.place[row] - 1])
    # Between two named people, neither is the other's memory.
    if record.role != "assistant" or corpus["length"][row] > _MAX_TERMS or before < 0 or corpus["name"][before] >= 0:
        return None
    prompt = corpus.records[before].text[:400]
    was_asked = asks(prompt)
    own = {term for word in words_of(record.text) if not is_pleasantry([word]) for term in terms_of(word)} - TALK
    terms = sorted(own.difference(terms_in(prompt)) if was_asked else own)
    numbers, _, rows, _ = corpus.occurrences(terms)
    told = corpus["by_user"][rows] & ~corpus["bare_question"][rows] & (rows < row)
    if not told.any():
        return None
    rarity = np.log1p(len(corpus) / np.maximum(np.bincount(numbers[rows <= row], minlength=len(terms)), 2))
    pairs = np.unique(np.stack([rows[told], numbers[told]]), axis=1)
    shares = np.bincount(pairs[0], rarity[pairs[1]]) / rarity.sum()
    about_the_user = was_asked and _ABOUT_ONESELF.search(prompt) and not _SEEKS_ADVICE.search(prompt)
    source = len(shares) - 1 - int(shares[::-1].argmax())
    return source if shares[source] >= (_SHARE_IF_ASKED if about_the_user else _SHARE) else None
