"""From a measured pool to the messages that come back: the gate, the order, and the rules of live chat."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from conversational.recall.passages import PASSAGE_BYTES, passage_spans
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.ranker.keywords import Scores
from conversational.recall.ranker.query import Query
from conversational.recall.ranker.signals import AROUND, Pool, of_neighbours
from conversational.recall.terms import STOP_WORDS, is_acknowledgement, words_of
from conversational.records import Record

NEXT_TO_A_MATCH = "next to a match"

_HALF_RELATED = 0.3
_LENDS_FROM = 0.51
_DUPLICATE_COSINE = 0.93
_SAME_QUESTION_COSINE = 0.8
_SHORT_ANSWER_TERMS = 8
# A question can tell something too: a number, a name, or "can you remember that I ...".
_DETAIL = re.compile(r"\d+|(?<= )[A-Z]\w+|\bthat (?:I|my|we|our)\b.*")
# A later statement this near to the best one, and nearly as near to the query, may be its correction.
_UPDATE_COSINE = 0.55
_UPDATE_SHARE = 0.8


@dataclass
class Found:
    record: Record
    excerpt: str
    similarity: float
    cosine: float | None
    reason: str
    partner: Record | None


@dataclass
class Ranking:
    found: list[Found] = field(default_factory=list)
    # Related, but saying nothing that the query or a better hit does not.
    repeats: list[Found] = field(default_factory=list)
    # The best of those under `min_similarity`.
    unrelated: list[tuple[Record, float]] = field(default_factory=list)


def to_similarity(cosine: Scores, related_cosine: float) -> Scores:
    """Two straight lines: 0 to 0, `related_cosine` to 0.5, and 1 to 1."""
    return np.interp(cosine, (0, related_cosine, 1), (0, 0.5, 1))


def similarities(corpus: Corpus, query: Query, pool: Pool, related_cosine: float) -> dict[str, Scores]:
    """Each kind of evidence that a candidate is related, on the one scale."""
    meaning = to_similarity(pool.meaning.cosine, related_cosine)
    keywords = np.interp(np.maximum(pool.coverage, pool.signals["literal"]), (0, 0.5, 1), (0, 0.5, 0.85))
    # A message shares in a related neighbour's similarity, and stays below it. The reply to a match, and a
    # correction of it, need no more than that. The others must be half related themselves, or a match would bring
    # along whatever was said next.
    own = np.maximum(meaning, keywords)
    around = of_neighbours(corpus, pool.rows, own, AROUND).max(axis=1) * (own >= _HALF_RELATED)
    previous, before_that = of_neighbours(corpus, pool.rows, own, (-1, -2)).T
    lent = np.maximum(np.maximum(around, previous), before_that * corpus["corrects"][pool.rows])
    return {
        "meaning": meaning,
        "keywords": keywords,
        "meaning in context": to_similarity(pool.meaning.context_cosine, related_cosine),
        NEXT_TO_A_MATCH: np.interp(lent, (0, _LENDS_FROM, 1), (0, 0.5, 0.7)),
        "date": 0.5 * (pool.signals["date"] == 1) * query.only_a_date,
    }


def rank(
    corpus: Corpus, query: Query, pool: Pool, related_cosine: float, limit: int, least: float, hidden: Scores
) -> Ranking:
    evidence = similarities(corpus, query, pool, related_cosine)
    table = np.stack(list(evidence.values()))
    similarity, reasons = table.max(axis=0).round(6), list(evidence)

    def found(candidate: int) -> Found:
        row = int(pool.rows[candidate])
        record = corpus.records[row]
        start, end = passage_spans(record.text)[pool.best_passage(candidate)]
        cosine = float(pool.meaning.cosine[candidate].clip(-1, 1)) if pool.meaning.known[candidate] else None
        reason = reasons[int(table[:, candidate].argmax())]
        partner = _partner(corpus, row)
        if partner and hidden[corpus.row_of[partner.seq]]:
            partner = None
        return Found(record, record.text[start:end].strip(), float(similarity[candidate]), cosine, reason, partner)

    order = np.lexsort((-corpus["seq"][pool.rows], -pool.scores.round(4)))
    related = order[similarity[order] >= least].tolist()
    chosen, repeats = _distinct(corpus, query, pool, related, limit)
    update = _latest_word(corpus, pool, chosen, set(related).difference(repeats)) if query.about_now else None
    if limit > 1 and update is not None:
        chosen[-1] = update
    nearest_misses = np.where(similarity < least, -similarity, 1).argsort()[:3].tolist()
    return Ranking(
        [found(candidate) for candidate in chosen],
        [found(candidate) for candidate in repeats[:limit]],
        [(corpus.records[pool.rows[n]], float(similarity[n])) for n in nearest_misses if similarity[n] < least],
    )


def _distinct(
    corpus: Corpus, query: Query, pool: Pool, related: Sequence[int], limit: int
) -> tuple[list[int], list[int]]:
    """Set aside what adds nothing, and all but the latest of messages that say the same."""
    chosen: list[int] = []
    repeats: list[int] = []
    sayings: list[tuple[list[str], list[str]]] = []
    for candidate in related:
        if len(chosen) == limit:
            break
        row = int(pool.rows[candidate])
        record = corpus.records[row]
        words = words_of(record.text[:PASSAGE_BYTES])
        question = _partner(corpus, row) if len(words) < 4 and not corpus["bare_question"][row] else None
        if corpus["bare_question"][row]:
            tells = not set(words_of(" ".join(_DETAIL.findall(record.text)))) <= set(query.words)
            empty = words == query.words or (pool.meaning.cosine[candidate] > _SAME_QUESTION_COSINE and not tells)
        else:
            empty = is_acknowledgement(words) and not (question and "?" in question.text[-200:])
        if empty:
            repeats.append(candidate)
            continue
        # "Yes" says whatever it answers, and the same words from two people are two facts.
        words = [record.name or "", *words, *words_of(question.text[-200:] if question else "")]
        content = [word for word in words if word not in STOP_WORDS]
        for place, (said, said_content) in enumerate(sayings):
            # Near in meaning is not enough: two orders that differ in one number are two facts as well.
            alike = (
                content == said_content and pool.meaning.cosine_between(candidate, chosen[place]) > _DUPLICATE_COSINE
            )
            if corpus["passages"][row] == 1 and (words == said or alike):
                older = candidate
                if pool.rows[chosen[place]] < row and not query.periods:
                    older, chosen[place] = chosen[place], candidate
                repeats.append(older)
                break
        else:
            chosen.append(candidate)
            sayings.append((words, content))
    return chosen, repeats


def _latest_word(corpus: Corpus, pool: Pool, chosen: Sequence[int], related: set[int]) -> int | None:
    """The user's latest statement on the best hit's subject, if older ones have taken every place."""
    if len(related) <= len(chosen) or not chosen:
        return None
    times, best, rows, cosine = corpus["at"][pool.rows], chosen[0], pool.rows, pool.meaning.cosine
    own = (
        corpus["by_user"][rows] & ~corpus["bare_question"][rows] & (corpus["name"][rows] == corpus["name"][rows[best]])
    )
    if not own[best]:
        return None
    near = (own & (cosine >= _UPDATE_SHARE * cosine[best])).nonzero()[0]
    near = near[pool.meaning.cosine_between(best, near) >= _UPDATE_COSINE]
    same_subject = related.intersection([*near.tolist(), *(own & (pool.coverage > 0.99)).nonzero()[0].tolist()])
    latest = max(same_subject, key=lambda n: (times[n], rows[n]), default=best)
    return None if latest in chosen else latest


def _partner(corpus: Corpus, row: int) -> Record | None:
    """The question that a short message answers, or the answer to a bare question."""
    before, after = map(int, corpus.neighbours(np.array([row]), (-1, 1))[0])
    role = corpus.records[row].role
    if corpus["bare_question"][row] and after >= 0 and corpus.records[after].role != role:
        return corpus.records[after]
    if corpus["length"][row] <= _SHORT_ANSWER_TERMS and before >= 0 and (asked := corpus.records[before]).role != role:
        # Whatever the user wrote is what the assistant answers; the user only answers a question.
        return asked if role == "assistant" or asked.text.rstrip().endswith(("?", "？")) else None
    return None
