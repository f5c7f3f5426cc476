"""Refit the ranker's weights, and show what each signal is worth on a set that it was not fitted on.

    python benchmarks/fit_ranker.py --data DIR [--write]

This reads the ranker's internals, and scores its order alone. `recall.py` measures what users get.
"""

import argparse
import re
from pathlib import Path

import conversations
import numpy as np
from cached_embedder import CachedEmbedder

from conversational.clock import Clock
from conversational.indexes.exact import Matrix
from conversational.recall.ranker import weights
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.ranker.meaning import Meaning
from conversational.recall.ranker.query import gist, read_query
from conversational.recall.ranker.signals import WordSignals, measure
from conversational.recall.scale import Scale
from conversational.recall.statements.judge import default_judge
from conversational.recall.statements.links import Links
from conversational.recall.statements.relevance import MessageRelevance
from conversational.recall.statements.sentences import embedded_texts
from conversational.recall.statements.table import Statements
from conversational.records import Record

# The other rules apply to vague queries, which these sets hardly have.
FIXED = ("literal", "bare_question")
RIDGE = 2e-3
# Only one set has a user and an assistant, so the other two say nothing about this weight.
# When that set is left out, it keeps its released value.
ONE_SET_ONLY = "by_user"


def measured(conversation, embedder):
    records = [
        Record(seq, "s", line.id, line.id, line.at.timestamp(), line.role, line.name, line.text, "", "")
        for seq, line in enumerate(conversation.lines, 1)
    ]
    corpus, statements, matrix = Corpus(), Statements(), Matrix(384)
    corpus.add(records)
    statements.add(corpus.records)
    vectors = {record.seq: embedder.embed_documents(embedded_texts(record)) for record in corpus.records}
    passages = dict(zip(vectors, corpus["passages"].tolist(), strict=True))
    matrix.add({seq: vectors[seq][:count] for seq, count in passages.items()})
    statements.clear_vectors(384)
    statements.take_vectors(vectors, passages)
    statements.use_judge(default_judge())
    hidden = np.zeros(len(corpus), bool)
    for question in conversation.questions:
        text = gist(question.text)
        query = read_query(text, corpus, Clock())
        asked = [embedder.embed_query(wording) for wording in (text, query.subject) if wording]
        meaning, relevance = (
            Meaning(corpus, matrix, asked, ()),
            MessageRelevance(corpus, statements, Links(statements), hidden, Scale()),
        )
        relevance.measure(text, query.terms, meaning.query)
        pool = measure(corpus, query, WordSignals(corpus, query, hidden), meaning, relevance, matrix, 20)
        shares = [(corpus.records[row].id in question.evidence) / len(question.evidence) for row in pool.rows]
        yield conversation.dataset, pool.signals, np.array(shares)


class Problem:
    """Every question's pool, padded to one size."""

    def __init__(self, questions):
        size = max(len(shares) for _, _, shares in questions)

        def table(rows, fill=0):
            return np.array([np.pad(np.float32(row), (0, size - len(row)), constant_values=fill) for row in rows])

        self.sets = np.array([name for name, _, _ in questions])
        self.set_names = list(dict.fromkeys(self.sets))
        self.truth = table([shares for _, _, shares in questions])
        self.signals = {name: table([signals[name] for _, signals, _ in questions]) for name in questions[0][1]}
        self.fixed = table([np.zeros(len(shares)) for _, _, shares in questions], -1e4)
        self.fixed += sum(weight * self.signals[name] for name, weight in weights.RULES.items() if name in FIXED)
        self.importance = np.array([1 / (self.sets == name).sum() for name in self.sets], np.float32)

    def fit(self, names, training):
        """Newton's method on a softmax loss, with each set counting the same."""
        x = np.stack([self.signals[name][training] for name in names], axis=2)
        truth, importance = self.truth[training], self.importance[training] / self.importance[training].sum()
        mass, flat, w = truth.sum(1) * importance, x.reshape(-1, len(names)), np.zeros(len(names), np.float32)
        for _ in range(50):
            scores = x @ w + self.fixed[training]
            p = np.exp(scores - scores.max(1, keepdims=True))
            p /= p.sum(1, keepdims=True)
            gradient = (p * mass[:, None] - truth * importance[:, None]).ravel() @ flat + RIDGE * w
            means = np.einsum("qn,qnk->qk", p, x)
            curvature = (flat * (p * mass[:, None]).reshape(-1, 1)).T @ flat - (means * mass[:, None]).T @ means
            step = np.linalg.solve(curvature + RIDGE * np.eye(len(names)), gradient)
            w -= np.float32(step / (1 + 2 * np.sqrt(abs(gradient @ step))))
            if gradient @ step < 1e-6:
                break
        fitted = dict(zip(names, w.tolist(), strict=True))
        if ONE_SET_ONLY in names and not self.signals[ONE_SET_ONLY][training].any():
            fitted[ONE_SET_ONLY] = weights.WEIGHTS[ONE_SET_ONLY]
        return fitted

    def recall(self, fitted, name):
        scores = self.fixed + sum(weight * self.signals[signal] for signal, weight in fitted.items())
        found = np.take_along_axis(self.truth, np.argsort(-scores, axis=1), axis=1)[self.sets == name]
        return [found[:, :k].sum(1).mean() for k in (5, 20)]

    def row(self, label, names):
        fitted = self.fit(names, self.sets != "")
        together = np.mean([self.recall(fitted, name) for name in self.set_names], axis=0)
        held_out = [self.recall(self.fit(names, self.sets != name), name) for name in self.set_names]
        cells = [f"{at5:.3f} / {at20:.3f}" for at5, at20 in (together, *held_out, np.mean(held_out, axis=0))]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
        return fitted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--write", action="store_true", help="put the fitted weights in the source")
    args = parser.parse_args()
    embedder = CachedEmbedder()
    problem = Problem([item for chat in conversations.read(args.data) for item in measured(chat, embedder)])
    names = list(weights.WEIGHTS)
    print(
        f"| signals | fitted on all | {' | '.join(f'{name} left out' for name in problem.set_names)} | mean left out |"
    )
    print("|---" * (len(problem.set_names) + 3) + "|")
    fitted = problem.row("all", names)
    for name in names:
        problem.row(f"without `{name}`", [other for other in names if other != name])
    print({name: round(weight, 2) for name, weight in fitted.items()})
    if args.write:
        path = Path(weights.__file__)
        source = path.read_text()
        for name, weight in fitted.items():
            source = re.sub(rf'"{name}": [-\d.]+', f'"{name}": {round(weight, 2)}', source)
        path.write_text(source)


if __name__ == "__main__":
    main()
