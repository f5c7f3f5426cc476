"""The benchmarks' data as catalogs and questions, for fitting. This reads the library's internals."""

import time
from dataclasses import dataclass
from pathlib import Path

import conversations
import lives
import numpy as np
import sittings

from conversational.clock import Clock
from conversational.messages import as_messages, to_record
from conversational.recall.catalog import Catalog
from conversational.recall.items import analyse, texts_to_embed
from conversational.recall.judge import judge_of
from conversational.recall.query import Query, gist, read_query
from conversational.recall.rank import Asked
from conversational.records import Record

# These kinds are answered by when something was said.
NOT_RANKED = ("resume", "time")


@dataclass
class Case:
    """One question. Each of its `needs` marks the items of which any one would do."""

    dataset: str
    catalog: Catalog
    query: Query
    asked: Asked
    hidden: np.ndarray
    needs: list[np.ndarray]
    kind: str = ""


class Scope:
    """One user's or one conversation's messages, as records with no `seq`."""

    def __init__(self, dataset, messages, embedder):
        self.dataset, self.embedder = dataset, embedder
        self.records = [record._replace(seq=seq) for seq, record in enumerate(messages, 1)]
        analyses = [analyse(record) for record in self.records]
        texts = [texts_to_embed(*pair) for pair in zip(self.records, analyses, strict=True)]
        embedder.embed_documents([text for own in texts for text in own])
        self.catalog = Catalog(len(embedder.embed_query("size")))
        self.catalog.use_judge(judge_of(embedder.model))
        packed = [
            (a.with_vectors(embedder.embed_documents(own)) if own else a).pack()
            for a, own in zip(analyses, texts, strict=True)
        ]
        self.catalog.add([r.seq for r in self.records], [r.session_id for r in self.records], packed)
        self.texts = [text for own in texts for text in own]

    def with_id(self, message_id):
        return np.array([record.id == message_id for record in self.records])[self.catalog.items["message"]]

    def with_phrase(self, phrases):
        """Any item of an action stands for it, since a hit brings both the call and the result."""
        has, layout = np.array([any(phrase in text for phrase in phrases) for text in self.texts]), self.catalog.layout
        return has | (layout.of_action & (layout.best_by_message(has) * (layout.passages == 1) > 0)[layout.message])

    def case(self, question, needs, kind="", before=(), visible=None):
        last_turn = [Record(0, "", "", "", 0, "user", None, text, "", "") for text in before[-1:]]
        query = read_query(gist(question), self.catalog, Clock(), last_turn)
        vector = self.embedder.embed_query(query.text)
        subject = self.embedder.embed_query(query.subject) if query.subject else None
        hidden = np.arange(len(self.catalog)) >= (len(self.catalog) if visible is None else visible)
        needs = [need for need in needs if need.any()]
        return Case(self.dataset, self.catalog, query, Asked(vector, subject), hidden, needs, kind)


def cases(folder: Path, embedder) -> list[Case]:
    found = [*_of_lives(folder, embedder), *_of_conversations(folder, embedder), *_of_sittings(folder, embedder)]
    return [case for case in [*found, *_of_codes(embedder)] if case.needs]


def _of_lives(folder, embedder):
    for life in lives.read(folder):
        messages = [
            to_record(message, str(number), str(place), time.time() - 86400 * session["days_ago"] + 120 * place)
            for number, session in enumerate(life.sessions)
            for place, turn in enumerate(session["turns"])
            for message in as_messages(lives.messages_of(*turn))
        ]
        scope = Scope(life.dataset, messages, embedder)
        for question in life.questions:
            if question.kind not in NOT_RANKED and not question.before:
                yield scope.case(question.question, map(scope.with_phrase, question.needs), question.kind)


def _spoken(session, lines):
    return [Record(0, session, m.id, "", m.at.timestamp(), m.role, m.name, m.text, "", "") for m in lines]


def _of_conversations(folder, embedder):
    for chat in conversations.read(folder):
        scope = Scope(chat.dataset, _spoken("s", chat.lines), embedder)
        for question in chat.questions:
            yield scope.case(question.text, map(scope.with_id, question.evidence))


def _of_sittings(folder, embedder):
    for history in sittings.read(folder):
        spoken = [_spoken(str(number), sitting.lines) for number, sitting in enumerate(history.sittings)]
        scope = Scope(history.dataset, [message for own in spoken for message in own], embedder)
        for number, sitting in enumerate(history.sittings):
            for question in sitting.questions:
                visible = sum(map(len, spoken[:number]))
                yield scope.case(question.text, map(scope.with_id, question.evidence), visible=visible)


def _of_codes(embedder):
    """The other sets hardly have a code among many like it."""
    chance = np.random.default_rng(0)
    for thing, fate in (("ticket", "is still open"), ("invoice", "was paid twice"), ("parcel", "went to the depot")):
        codes = [f"{thing[:2].upper()}-{number}" for number in chance.choice(range(7100, 7400), 60, replace=False)]
        roles = chance.choice(["user", "assistant"], len(codes))
        texts = [
            f"{'My' if role == 'user' else 'Your'} {thing} {code} {fate}."
            for role, code in zip(roles, codes, strict=True)
        ]
        said = enumerate(zip(codes, roles, texts, strict=True))
        records = [Record(0, "s", code, "", at, role, None, text, "", "") for at, (code, role, text) in said]
        scope = Scope("codes", records, embedder)
        for number, code in enumerate(codes[:20]):
            asked = ("Any news of {}?", f"where is my {thing} {{}}", "Check {} for me", "{}")[number % 4]
            yield scope.case(asked.format(code if number % 3 else code[3:]), [scope.with_id(code)])
