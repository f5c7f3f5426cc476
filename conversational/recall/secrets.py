"""Mask the credentials in what is quoted, unless the query asks for that very one."""

from __future__ import annotations

import functools

import numpy as np

from conversational.credentials import CARD, KEY, Secret, answers_in, echoes_in, find_secrets, labels_in, masked
from conversational.recall.catalog import Catalog
from conversational.recall.items import SECRET_KINDS, SECRET_TAG, USER, tag_of
from conversational.recall.languages import ASKING_FOR_A_SECRET, TALK, URL_WORDS
from conversational.recall.passages import Span
from conversational.recall.query import Query
from conversational.recall.terms import language_of, terms_in, terms_of, words_of

# A private key is the longest credential, so this much around a span tells what is in it.
_CONTEXT_CHARS = 8000
# The text around a credential says which one it is.
_NAMING_CHARS = 200
_ASKS_TO_RECALL = 0.4


class Masker:
    """One query's. A message's analysis says whether it holds a credential, so that no other is scanned."""

    def __init__(self, catalog: Catalog, query: Query) -> None:
        self._catalog, self._query = catalog, query
        self._has_any = bool(catalog.messages["has_secret"].any() or catalog.messages["asks_for"].any())

    def piece(self, row: int, text: str, span: Span, place: int | None) -> str:
        """A span of a message's text. `place` is the message's among the hits, or None if it is volunteered."""
        messages, (start, end) = self._catalog.messages, span
        if not self._has_any:
            return text[start:end]
        secrets, before = [], self._catalog.layout.previous[row]
        if messages["has_secret"][row]:
            first = max(0, start - _CONTEXT_CHARS)
            found = find_secrets(text[first : end + _CONTEXT_CHARS])
            secrets = [Secret(first + secret.start, first + secret.end, secret.kind) for secret in found]
        if before >= 0 and messages["asks_for"][before] and messages["role"][row] == USER:
            secrets += answers_in(text, SECRET_KINDS[messages["asks_for"][before]])
        if self._known:  # A reply or a tool call may repeat a credential without saying what it is.
            echoes = echoes_in(text, lambda word: tag_of(SECRET_TAG, word) in self._known, start, end)
            secrets += [echo for echo in echoes if not any(echo[:2] == old[:2] for old in secrets)]
        if place is not None:
            secrets = [secret for secret in secrets if not self._is_asked_for(secret, text, place)]
        return masked(text, secrets, start, end) if secrets else text[start:end]

    @functools.cached_property
    def _known(self) -> set[int]:
        """The tags of the messages that hold a credential, among which are those of its value."""
        messages, tags = self._catalog.messages, self._catalog.tags
        seqs = messages["seq"][messages["has_secret"]]
        return set(tags["tag"][np.isin(tags["seq"], seqs)].tolist()) if len(seqs) else set()

    @functools.cached_property
    def _wanted(self) -> tuple[dict[str, bool], set[str]]:
        """The kinds that the query names, with whether it surely does; and its other terms, which say whose."""
        text = self._query.text
        labels = labels_in(text)
        kinds = {label.kind: label.is_sure for label in sorted(labels, key=lambda label: label.is_sure)}
        for label in reversed(labels):
            if label.is_sure or label.kind in (KEY, CARD):  # "Wifi" both names a password and says which.
                text = f"{text[: label.start]} {text[label.end :]}"
        words = words_of(text)
        own = [word for word in words if word not in TALK and word not in ASKING_FOR_A_SECRET]
        return kinds, set(terms_of(own, language_of(self._query.words)))

    def _is_asked_for(self, secret: Secret, text: str, place: int) -> bool:
        kinds, terms = self._wanted
        around = text[max(0, secret.start - _NAMING_CHARS) : secret.end + _NAMING_CHARS]
        is_in_a_url = text.startswith("@", secret.end) and not URL_WORDS.isdisjoint(self._query.words)
        if secret.kind not in kinds and not is_in_a_url:
            return False
        named = terms.intersection(terms_in(around))
        if 2 * len(named) > len(terms) or not terms:
            return True
        # It may call the thing otherwise, as in "the router's password" for the wifi's.
        intent = self._query.intent
        asks_to_recall = intent.fact + intent.assistant > _ASKS_TO_RECALL
        return asks_to_recall and (2 * len(named) == len(terms) or (not place and kinds.get(secret.kind, False)))
