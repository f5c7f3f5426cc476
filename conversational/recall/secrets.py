"""Mask the credentials in what is quoted, unless the query asks for that very one."""

from __future__ import annotations

import functools
import re

import numpy as np

from conversational.credentials import KEY, PASSWORD, Secret, answers_in, echoes_in, find_secrets, labels_in, masked
from conversational.recall.catalog import Catalog
from conversational.recall.items import SECRET_KINDS, SECRET_TAG, USER, tag_of
from conversational.recall.languages import AROUND_A_SECRET, ASKING_FOR_A_VALUE, QUESTION_MARKS, TALK, URL_WORDS
from conversational.recall.passages import Span
from conversational.recall.query import Query
from conversational.recall.terms import language_of, terms_in, terms_of, words_of

# A private key is the longest credential, so this much around a span tells what is in it.
_CONTEXT_CHARS = 8000
# The text around a credential says which one it is.
_NAMING_CHARS = 200
_ASKS_TO_RECALL = 0.4
_NAMING_NONE = TALK | ASKING_FOR_A_VALUE | AROUND_A_SECRET | URL_WORDS
_WIFI = re.compile("wi-fi", re.IGNORECASE)


class KnownSecrets:
    """A scope's credentials. It has the tags of the messages that hold one, among which are those of its value."""

    def __init__(self, catalog: Catalog) -> None:
        seqs, tags = catalog.messages["seq"][catalog.messages["has_secret"]], catalog.tags
        self._tags = set(tags["tag"][np.isin(tags["seq"], seqs)].tolist()) if len(seqs) else set()
        self.any = bool(self._tags)

    def has(self, word: str) -> bool:
        return tag_of(SECRET_TAG, word) in self._tags

    def masked_in(self, text: str) -> str:
        return masked(text, echoes_in(text, self.has)) if self.any else text


class Masker:
    """One query's. A message's analysis says whether it holds a credential, so that no other is scanned."""

    def __init__(self, catalog: Catalog, query: Query) -> None:
        self._catalog, self._query = catalog, query
        self._has_any = bool(catalog.messages["has_secret"].any() or catalog.messages["asks_for"].any())

    def piece(self, row: int, text: str, span: Span, is_a_match: bool) -> str:
        """A span of a message's text. Only one that `is_a_match` for the query may show a credential."""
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
        if self._known.any:  # A reply or a tool call may repeat a credential without saying what it is.
            echoes = echoes_in(text, self._known.has, start, end)
            secrets += [echo for echo in echoes if not any(echo[:2] == old[:2] for old in secrets)]
        if is_a_match:
            secrets = [secret for secret in secrets if not self._is_asked_for(secret, text)]
        return masked(text, secrets, start, end) if secrets else text[start:end]

    @functools.cached_property
    def _known(self) -> KnownSecrets:
        return KnownSecrets(self._catalog)

    @functools.cached_property
    def _wanted(self) -> tuple[set[str], set[str], bool]:
        """The kinds that the query names; its other terms, which say whose; and whether it asks for a value."""
        text, words = _WIFI.sub("wifi", self._query.text), self._query.words
        asks, labels, kinds = not ASKING_FOR_A_VALUE.isdisjoint(words), labels_in(text), set[str]()
        for label in reversed(labels):
            word = text[label.start : label.end].lower()
            if label.is_sure or asks or len(labels) > 1:  # "Is the wifi down?" names no password.
                kinds |= {PASSWORD, KEY} if word.startswith("cred") else {label.kind}
            if word not in ("wifi", "wlan"):  # These both name a password and say which.
                text = f"{text[: label.start]} {text[label.end :]}"
        own = [word for word in words_of(text) if word not in _NAMING_NONE]
        is_question = self._query.text.rstrip().endswith(QUESTION_MARKS) or len(words) <= 2
        return kinds, set(terms_of(own, language_of(words))), asks or is_question

    def _is_asked_for(self, secret: Secret, text: str) -> bool:
        kinds, terms, asks = self._wanted
        is_in_a_url = text.startswith("@", secret.end) and not URL_WORDS.isdisjoint(self._query.words)
        if secret.kind not in kinds and not (is_in_a_url and asks):
            return False
        around = text[max(0, secret.start - _NAMING_CHARS) : secret.end + _NAMING_CHARS]
        named, intent = terms.intersection(terms_in(_WIFI.sub("wifi", around))), self._query.intent
        if not terms:
            return asks
        asks_to_recall = asks and intent.fact + intent.assistant > _ASKS_TO_RECALL
        return 2 * len(named) > len(terms) or (asks_to_recall and 2 * len(named) == len(terms))
