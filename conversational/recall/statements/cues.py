"""What a statement's English wording alone says of how long it will hold."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from importlib import resources
from itertools import pairwise
from typing import NamedTuple

from conversational.recall.statements.topics import TOPICS, topics_named
from conversational.recall.terms import terms_of, words_of

_I = r"(?:i|we)(?:'m|m| am|'re| are|'ve|ve| have|'d| would)?(?: (?:\w+ly|also|just|still|always|now|do|been|much))*"
_CUES = {
    "first person": r"\b(?:i|im|ive|my|we|our|mine|mi|je|ich|mein\w*)\b|我|私",
    "who they are": rf"\b(?:{_I} (?:an?|from|live|work|own|speak|teach|study)|as an?|my \w+(?: \w+)? is)\b",
    "taste": rf"\b(?:{_I} (?:prefer|love|like|enjoy|hate|dislike|detest|avoid|refuse|tend|only|never)|favou?rite|"
    r"can'?t stand|not (?:a|a big|much of a) fan|averse|aversion|rather than|steer clear|prefer\w*)\b",
    "constraint": rf"\b(?:{_I} (?:can'?t|cannot|don'?t|do not|won'?t|must)|allerg\w+|intoleran\w+|not allowed)\b",
    "habit": r"\b(?:always|never|usually|every|since|for (?:\w+ )?years|daily)\b",
    "decision": r"\b(?:decided|going with|went (?:w|with)|chose|settled on|booked|bought|signed|goal|aim|budget)\b",
    "to be remembered": r"\b(?:remember|for the record|fyi|btw|keep in mind|note that|from now on)\b",
    "change": r"\b(?:now|no longer|any ?more|these days|moved|relocated|quit|left|gave up|given up|gone off|stopped|"
    r"start(?:ed|ing)?|switched|swapped|changed|new|instead|sold|split|broke up|turned \d+|renam\w+|pushed|postponed|"
    r"cancell?ed|upped|raised|lowered|migrated|replaced|promoted|update|actually|turns out|as well|got (?:it|the))\b",
    "passing": r"\b(?:today|tonight|this (?:morning|afternoon|evening)|right now|at the moment|brb|gotta go)\b",
    "request": r"\b(?:can you|could you|help me|need (?:some )?help|i'?m looking for|i was wondering)\b"
    r"|^\W*(?:please )?(?:write|give|make|explain|list|show|create|convert|draft|suggest|describe|generate)\b",
    "reaction": r"\b(?:thanks?|appreciate|sounds|"
    r"(?:great|good|helpful|excellent) (?:idea|point|tip|advice|suggestion)s?|"
    r"i'?ll (?:\w+ly )?(?:try|check|look|give|keep|consider))\b",
}
_PATTERNS = [(f"[{name}]", re.compile(pattern)) for name, pattern in _CUES.items()]
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]")


class Cues(NamedTuple):
    """What the words of one statement show. `lasting` and `essential` are log-odds, and `topics` follows `TOPICS`."""

    lasting: float
    essential: float
    announces_change: bool
    topics: list[float]


def features_of(text: str, topics: Sequence[float]) -> set[str]:
    """A statement's stems and pairs of stems, with small words kept, and its cues, in brackets."""
    words = ["0" if word[0].isdigit() else (terms_of(word) or (word,))[0] for word in words_of(text)]
    plain = text.lower().replace("’", "'")
    features = {"[always]", f"[length {len(words).bit_length()}]", *words, *map(" ".join, pairwise(["^", *words]))}
    features.update(name for name, pattern in _PATTERNS if pattern.search(plain))
    features.update(f"[{topic}]" for topic, named in zip(TOPICS, topics, strict=True) if named)
    if _NAME.search(text):
        features.add("[name]")
    return features


def read_cues(text: str, terms: Sequence[str]) -> Cues:
    topics, weights = topics_named(text, terms), _weights()
    features = features_of(text, topics)
    known = [weights[feature] for feature in features if feature in weights]
    lasting, essential = (round(sum(column), 4) for column in zip(*known, strict=True))
    return Cues(lasting, essential, "[change]" in features, topics)


@functools.cache
def _weights() -> dict[str, tuple[float, float]]:
    """Two logistic regressions, fitted by benchmarks/fit_judge.py."""
    lines = resources.files(__package__).joinpath("word_weights.tsv").read_text("utf-8").splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return {feature: (float(lasting), float(essential)) for feature, lasting, essential in rows}
