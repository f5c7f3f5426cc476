"""From a measured pool to the messages that come back: the gate, the order, and the rules of live chat."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from conversational.recall.columns import Rows, Scores
from conversational.recall.passages import PASSAGE_BYTES, passage_spans
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.ranker.echoes import source_of_echo
from conversational.recall.ranker.query import Query
from conversational.recall.ranker.signals import AROUND, Pool, of_neighbours
from conversational.recall.scale import Scale
from conversational.recall.statements.relevance import MessageRelevance
from conversational.recall.terms import STOP_WORDS, is_pleasantry, word_set, words_of
from conversational.records import Dropped, Record

NEXT_TO_A_MATCH = "next to a match"
LATER_WORD = "may change a match"

_BEST_ROWS = 20
_YES_OR_NO = word_set("yes yeah yep yup sure no nope not both")
_HITS_WITH_UPDATES, _SHORT_QUERY_TERMS = 2, 2
# A lasting statement is related if its topic, with its inference added, reaches `_ON_TOPIC`.
_INFERENCE, _ON_TOPIC = 1.5, 0.42
_HALF_RELATED = 0.3
_LENDS_FROM = 0.51
_DUPLICATE_SIMILARITY = 0.95
_SAME_QUESTION_SIMILARITY = 0.857
_SHORT_ANSWER_TERMS = 8
# A question can tell something too: a number, a name, or "can you remember that I ...".
_DETAIL = re.compile(r"\d+|(?<= )[A-Z]\w+|\bthat (?:I|my|we|our)\b.*")
# A later statement this near to the best one, and nearly as near to the query, may be its correction.
_UPDATE_SIMILARITY = 0.68
_UPDATE_SHARE = 0.88


@dataclass
class Found:
    """A message that comes back, before it is made a `Hit`."""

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
    # The rows with the highest scores, best first, whether they come back or not.
    best_rows: list[int] = field(default_factory=list)
    explanation: Dropped | None = None


def too_low(similarity: float) -> str:
    """Rounded up, the figure could reach the threshold that it missed."""
    return f"similarity {math.floor(similarity * 100) / 100:.2f} is too low"


class Ranker:
    """Ranks one measured pool. A candidate is a position in the pool, and a row is a position in the corpus."""

    def __init__(
        self,
        corpus: Corpus,
        query: Query,
        pool: Pool,
        relevance: MessageRelevance,
        scale: Scale,
        hidden: Scores,
        in_view: Scores,
    ) -> None:
        """`hidden` marks the rows that may not come back, and `in_view` those of them that the agent has anyway."""
        self._in_view = in_view
        self._corpus, self._query, self._pool, self._relevance = corpus, query, pool, relevance
        self._scale, self._hidden = scale, hidden
        self._meaning = scale.similarity(pool.meaning.cosine)
        evidence = self._evidence()
        self._reasons, self._table = list(evidence), np.stack(list(evidence.values()))
        self._similarity = self._table.max(axis=0).round(6)

    def rank(self, limit: int, least: float) -> Ranking:
        pool, similarity = self._pool, self._similarity
        order = np.lexsort((-self._corpus["seq"][pool.rows], -pool.scores.round(4)))
        related = order[similarity[order] >= least].tolist()
        chosen, repeats = self._distinct(related, limit)
        found = [self._found(candidate) for candidate in chosen]
        if self._query.about_now and limit > 1:
            later = self._later_words(chosen, set(related).difference(repeats), least)
            found = _with_later_words(found, later, limit)
        misses = [
            n for n in np.where(similarity < least, -similarity, 1).argsort()[:3].tolist() if similarity[n] < least
        ]
        return Ranking(
            found,
            [self._found(candidate) for candidate in repeats[:limit]],
            [(self._corpus.records[pool.rows[candidate]], float(similarity[candidate])) for candidate in misses],
            pool.rows[order[:_BEST_ROWS]].tolist(),
        )

    def explain(self, row: int, limit: int, least: float) -> Dropped | None:
        """Why a message would not come back, if that is for its similarity or its score."""
        candidates = (self._pool.rows == row).nonzero()[0]
        if not len(candidates):
            return None
        candidate, record = int(candidates[0]), self._corpus.records[row]
        similarity = float(self._similarity[candidate])
        if similarity < least:
            return Dropped(record.id, f"{too_low(similarity)}, for min_similarity={least}")
        if not self._distinct([candidate], 1)[0]:
            return Dropped(record.id, "adds nothing new: it is a pleasantry, the same question, or an echo")
        better = int(((self._similarity >= least) & (self._pool.scores > self._pool.scores[candidate])).sum())
        return Dropped(
            record.id, f"similarity {similarity:.2f}, but {better} rank higher, for long_term_messages={limit}"
        )

    def _evidence(self) -> dict[str, Scores]:
        """Each kind of evidence that a candidate is related, on the one scale."""
        corpus, pool = self._corpus, self._pool
        keywords = np.interp(np.maximum(pool.coverage, pool.signals["literal"]), (0, 0.5, 1), (0, 0.5, 0.85))
        # A message shares in a related neighbour's similarity, and stays below it. The reply to a match, and a
        # correction of it, need no more than that. The others must be half related themselves, or a match would
        # bring along whatever was said next.
        own = np.maximum(self._meaning, keywords)
        around = of_neighbours(corpus, pool.rows, own, AROUND).max(axis=1) * (own >= _HALF_RELATED)
        previous, before_that = of_neighbours(corpus, pool.rows, own, (-1, -2)).T
        lent = np.maximum(np.maximum(around, previous), before_that * corpus["corrects"][pool.rows])
        topic = (pool.signals["topic"] + _INFERENCE * pool.signals["inference"]) * self._query.is_personal
        return {
            "meaning": self._meaning,
            "keywords": keywords,
            "meaning in context": self._scale.similarity(pool.meaning.context_cosine),
            "one sentence": pool.signals["statement_meaning"] * (pool.signals["lasting"] >= 0.5),
            NEXT_TO_A_MATCH: np.interp(lent, (0, _LENDS_FROM, 1), (0, 0.5, 0.7)),
            "topic": np.interp(topic, (_ON_TOPIC / 2, _ON_TOPIC, 1), (0, 0.5, 0.6)),
        }

    def _found(self, candidate: int) -> Found:
        pool = self._pool
        row = int(pool.rows[candidate])
        record = self._corpus.records[row]
        reason = self._reasons[int(self._table[:, candidate].argmax())]
        excerpt = record.text[slice(*passage_spans(record.text)[pool.best_passage(candidate)])].strip()
        if reason in ("one sentence", "topic"):
            excerpt = self._around(int(pool.statement[candidate]))
        cosine = float(pool.meaning.cosine[candidate].clip(-1, 1)) if pool.meaning.known[candidate] else None
        return Found(record, excerpt, float(self._similarity[candidate]), cosine, reason, self._visible_partner(row))

    def _around(self, statement: int) -> str:
        """The passage or two that hold a statement."""
        statements = self._relevance.statements
        text, start, end = statements.records[statement].text, statements["start"], statements["end"]
        spans = [span for span in passage_spans(text) if span[0] < end[statement] and span[1] > start[statement]]
        return text[spans[0][0] : spans[-1][1]].strip()

    def _visible_partner(self, row: int) -> Record | None:
        partner = _partner(self._corpus, row)
        if partner is None and not self._query.about_now:
            partner = _reply_to_a_problem(self._corpus, self._relevance, row)
        return None if partner is None or self._hidden[self._corpus.row_of[partner.seq]] else partner

    def _distinct(self, related: Sequence[int], limit: int) -> tuple[list[int], list[int]]:
        """Set aside what adds nothing, and all but the latest of messages that say the same."""
        corpus, pool = self._corpus, self._pool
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
            if self._says_nothing(candidate, words, question) or self._is_echo(row):
                repeats.append(candidate)
                continue
            # "Yes" says whatever it answers, and the same words from two people are two facts.
            words = [record.name or "", *words, *words_of(question.text[-200:] if question else "")]
            content = [word for word in words if word not in STOP_WORDS]
            for place, (said, said_content) in enumerate(sayings):
                # Near in meaning is not enough: two orders that differ in one number are two facts as well.
                alike = content == said_content and self._between(candidate, chosen[place]) > _DUPLICATE_SIMILARITY
                if corpus["passages"][row] == 1 and (words == said or alike):
                    older = candidate
                    if pool.rows[chosen[place]] < row and not self._query.periods:
                        older, chosen[place] = chosen[place], candidate
                    repeats.append(older)
                    break
            else:
                chosen.append(candidate)
                sayings.append((words, content))
        return chosen, repeats

    def _says_nothing(self, candidate: int, words: list[str], question: Record | None) -> bool:
        """Whether it only asks what the query asks, or is a pleasantry that answers no question."""
        row = self._pool.rows[candidate]
        if not self._corpus["bare_question"][row]:
            answers = question and "?" in question.text[-200:] and not _YES_OR_NO.isdisjoint(words)
            return is_pleasantry(words) and not answers
        details = words_of(" ".join(_DETAIL.findall(self._corpus.records[row].text)))
        tells = not set(details) <= set(self._query.words)
        return words == self._query.words or (self._meaning[candidate] > _SAME_QUESTION_SIMILARITY and not tells)

    def _is_echo(self, row: int) -> bool:
        """Whether it repeats the user's own word, or is a bare question that would bring such a reply along."""
        if self._query.asks_assistant:
            return False
        if self._corpus["bare_question"][row] and (answer := _partner(self._corpus, row)):
            row = self._corpus.row_of[answer.seq]
        source = source_of_echo(self._corpus, row)
        if source is None:
            return False
        # The echo stays if it alone leads to the fact, as when it puts a terse message in plain words.
        candidate = int(self._pool.rows.searchsorted(source).clip(max=len(self._pool.rows) - 1))
        return bool(
            self._in_view[source] or (self._pool.rows[candidate] == source and self._similarity[candidate] >= 0.5)
        )

    def _between(self, first: int, others: int | Rows) -> Scores:
        return self._scale.similarity(self._pool.meaning.cosine_between(first, others))

    def _later_words(self, chosen: Sequence[int], related: set[int], least: float) -> list[Found]:
        """What the user has said since that may have changed the best hits."""
        corpus, statements = self._corpus, self._relevance.statements
        latest = self._latest_on_subject(chosen, related)
        later = [] if latest is None else [self._found(latest)]
        if len(self._query.terms) > _SHORT_QUERY_TERMS:
            return later  # A precise query finds its later versions by itself.
        for candidate in chosen[:_HITS_WITH_UPDATES]:
            statement = int(self._pool.statement[candidate])
            if statement < 0 or self._relevance.lasting[statement] < 0:
                continue
            similarity = max(least, float(np.interp(self._similarity[candidate], (0, _LENDS_FROM, 1), (0, 0.5, 0.7))))
            for update in self._relevance.updates([statement])[statement]:
                bears_on_query = statements["announces_change"][update] or self._relevance.topic[update] >= _ON_TOPIC
                if self._relevance.lasting[update] < 0 or not bears_on_query:
                    continue
                record = statements.records[update]
                cosine = float(self._relevance.cosine[update].clip(-1, 1)) if statements["has_vector"][update] else None
                partner = self._visible_partner(corpus.row_of[record.seq])
                later.append(Found(record, self._around(update), similarity, cosine, LATER_WORD, partner))
        return later

    def _latest_on_subject(self, chosen: Sequence[int], related: set[int]) -> int | None:
        """The user's latest message on the best hit's subject, if older ones have taken every place."""
        if len(related) <= len(chosen) or not chosen:
            return None
        corpus, rows, best = self._corpus, self._pool.rows, chosen[0]
        same_speaker = corpus["name"][rows] == corpus["name"][rows[best]]
        own = corpus["by_user"][rows] & ~corpus["bare_question"][rows] & same_speaker
        # Between named people, a later message on a subject is seldom a correction.
        if not own[best] or (len(corpus.names) > 1 and corpus["name"][rows[best]] >= 0):
            return None
        near = (own & (self._meaning >= _UPDATE_SHARE * self._meaning[best])).nonzero()[0]
        near = near[self._between(best, near) >= _UPDATE_SIMILARITY]
        same_words = (own & (self._pool.coverage > 0.99)).nonzero()[0]
        same_subject = related.intersection([*near.tolist(), *same_words.tolist()])
        return max(same_subject, key=lambda n: (corpus["at"][rows[n]], rows[n]), default=None)


def _with_later_words(found: list[Found], later: Sequence[Found], limit: int) -> list[Found]:
    """The later words take the last places, and at most half of them."""
    wanted = list({item.record.seq: item for item in reversed(later)}.values())[::-1]
    held = {item.record.seq for item in found}
    added = [item for item in wanted if item.record.seq not in held][: limit // 2]
    needed = {item.record.seq for item in wanted}
    for item in reversed(found[1:]):
        if len(found) + len(added) > limit and item.record.seq not in needed:
            found.remove(item)
    return (found + added)[:limit]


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


def _reply_to_a_problem(corpus: Corpus, relevance: MessageRelevance, row: int) -> Record | None:
    """The answer to a user's short message that tells nothing lasting, such as "the boiler is dead"."""
    after = int(corpus.neighbours(np.array([row]), (1,))[0, 0])
    if not corpus["by_user"][row] or corpus["length"][row] > _SHORT_ANSWER_TERMS or after < 0:
        return None
    tells = (relevance.lasting[relevance.messages == row] > 0).any()
    return None if tells or corpus.records[after].role != "assistant" else corpus.records[after]
