"""Fit the scorer's weights, and show what each signal is worth on data that it was not fitted on.

    pip install --group fitting
    python benchmarks/fit_scorer.py --data DIR [--write] [--worth]

This scores the order alone. `recall.py` and `answerable.py` measure what users get.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import lives
import numpy as np
import scopes
from cached_embedder import CACHE, CachedEmbedder
from scipy import optimize

from conversational.recall import rank
from conversational.recall.columns import best_of
from conversational.recall.keywords import Matches

PUBLIC = ("LoCoMo", "REALTALK", "BEAM")
# What each set counts for in the fit. Any other is a life, and they share what is given to "lives".
IMPORTANCE = dict.fromkeys(PUBLIC, 1.5) | {
    "lives": 1.8,
    "PrefEval": 0.5,
    "RealMem": 0.4,
    "LoCoMo-Plus": 0.3,
    "codes": 0.3,
}
# Signals overlap, so what they are worth is measured by kind.
KINDS = {
    "meaning": ["meaning", "meaning of a sentence"],
    "need": ["need", "need that lasts, for a task"],
    "keywords": ["keywords", "phrase", "literal", "message's keywords"],
    "neighbours": ["nearby meaning", "nearby keywords"],
    "sitting": ["sitting's meaning", "sitting's keywords", "sitting's keywords, for a task", "opens a sitting"],
    "lasting": ["lasting", "lasting passage", "always, for a task", "change", "first person", "only asks"],
    "shape": ["sentence", "sentence of a named speaker", "passages"],
    "who said it": ["user", "user, for a task", "speaker"],
    "the assistant": ["user, when the assistant is asked", "question's keywords, when the assistant is asked"],
    "date": ["date"],
    "actions": ["action", "action, for a fact", "action's keywords", "request's meaning"],
}
SIGNALS = [name for names in KINDS.values() for name in names]
RIDGE = 3e-4
# Each question is fitted on its evidence, its likeliest other items, and a sample that stands for the rest.
LIKELIEST, SAMPLED = 250, 40
LEFT_OUT = CACHE / "weights_left_out.json"


class Problem:
    """Every question's candidates, end to end."""

    def __init__(self, cases):
        chance, tables, offsets, self.cases = np.random.default_rng(0), [], [], []
        for case in cases:
            self.names, table = self.signals(case)
            message = case.catalog.layout.message
            rough = table @ [rank.fitted_weights().get(name, 0.5 * (name == "meaning")) for name in self.names]
            is_visible = ~case.hidden[message]
            is_kept = np.any(case.needs, axis=0)
            is_kept[best_of(np.where(is_visible, rough, -np.inf), LIKELIEST)] = True
            rest = np.flatnonzero(is_visible & ~is_kept)
            sample = chance.choice(rest, min(SAMPLED, len(rest)), replace=False)
            rows = np.concatenate([np.flatnonzero(is_kept), sample])
            tables.append(table[rows])
            offsets.append(np.log(max(len(rest), 1) / max(len(sample), 1)) * np.isin(rows, sample))
            self.cases.append((case.dataset, message[rows], [need[rows] for need in case.needs]))
        self.table, self.offsets = np.concatenate(tables), np.concatenate(offsets).astype(np.float32)
        self.is_rare = np.array([case.kind == "assistant" for case in cases])
        self.sizes = np.array([len(table) for table in tables])
        self.starts = self.sizes.cumsum() - self.sizes
        self.sets = np.array([dataset for dataset, _, _ in self.cases])
        self.groups = np.array([dataset if dataset in IMPORTANCE else "lives" for dataset in self.sets])
        needs = [(n, np.flatnonzero(need), len(own)) for n, (_, _, own) in enumerate(self.cases) for need in own]
        self.evidence = np.concatenate([rows + self.starts[n] for n, rows, _ in needs])
        self.need_sizes = np.array([len(rows) for _, rows, _ in needs])
        self.need_cases, self.need_shares = np.array([n for n, _, _ in needs]), 1 / np.array([k for _, _, k in needs])

    @staticmethod
    def signals(case):
        catalog, query, matches = case.catalog, case.query, Matches(case.catalog, case.query)
        meaning, columns = rank.measure_meaning(catalog, query, case.asked), dict.fromkeys(SIGNALS, 0)
        for of_items, of_messages in (
            rank.word_signals(catalog, query, matches),
            rank.meaning_signals(catalog.layout, query, meaning, matches.coverage(1.0)),
        ):
            columns |= of_items | {name: values[catalog.layout.message] for name, values in of_messages.items()}
        return list(columns), np.stack(
            np.broadcast_arrays(*columns.values()), axis=1, dtype=np.float32, casting="unsafe"
        )

    def fit(self, left_out=(), without=(), start=None):
        """A softmax over each question's items, in which each need's items should together take much."""
        used = ~np.isin(self.sets, left_out) & ~np.char.startswith(self.sets, lives.HELD_OUT)
        counts = {group: max((used & (self.groups == group)).sum(), 1) for group in IMPORTANCE}
        importance = used * np.array([IMPORTANCE[group] / counts[group] for group in self.groups])
        importance *= 1 + 3 * self.is_rare
        importance /= importance.sum()
        of_needs, need_starts = (
            importance[self.need_cases] * self.need_shares,
            self.need_sizes.cumsum() - self.need_sizes,
        )
        scale = ~np.isin(self.names, without) / self.table[::7].std(axis=0)

        def loss(scaled):
            weights = scaled * scale
            scores = self.table @ weights.astype(np.float32) + self.offsets
            odds = np.exp(scores - np.maximum.reduceat(scores, self.starts).repeat(self.sizes))
            totals, needed = (
                np.add.reduceat(odds, self.starts),
                np.add.reduceat(odds[self.evidence], need_starts) + 1e-30,
            )
            slopes = odds * (importance / totals).astype(np.float32).repeat(self.sizes)
            np.subtract.at(slopes, self.evidence, odds[self.evidence] * (of_needs / needed).repeat(self.need_sizes))
            value = importance @ np.log(totals) - of_needs @ np.log(needed) + RIDGE / 2 * weights @ weights
            return value, (slopes @ self.table + RIDGE * weights) * scale

        first = np.zeros(len(scale)) if start is None else start / np.where(scale > 0, scale, np.inf)
        return optimize.minimize(loss, first, jac=True, method="L-BFGS-B", options={"ftol": 1e-5}).x * scale

    def shares(self, weights, sets):
        """For each question of these sets, its group, and the share of its needs in the top 5 and 20 messages."""
        scores = self.table @ weights.astype(np.float32)
        for number in np.flatnonzero(np.isin(self.sets, sets)):
            _, messages, needs = self.cases[number]
            ranked = messages[np.argsort(-scores[self.starts[number] :][: len(messages)])].tolist()
            ranked = list(dict.fromkeys(ranked))
            found = [[not set(messages[need].tolist()).isdisjoint(ranked[:k]) for need in needs] for k in (5, 20)]
            yield self.groups[number], np.mean(found, axis=1)

    def folds(self):
        """Each leaves out one public set, a third of the lives, and one of the other sets."""
        own = sorted(set(self.sets[self.groups == "lives"]))
        return [
            [name, other, *own[n::3]]
            for n, (name, other) in enumerate(zip(PUBLIC, ("PrefEval", "RealMem", "LoCoMo-Plus"), strict=True))
        ]

    def row(self, label, weights_of):
        shares = defaultdict(list)
        for fold in self.folds():
            for group, share in self.shares(weights_of(fold), fold):
                shares[group].append(share)
        means = {group: np.mean(found, axis=0) for group, found in shares.items()}
        public = np.mean([means.pop(name) for name in PUBLIC], axis=0)
        cells = [public, means.pop("lives"), np.mean(list(means.values()), axis=0)]
        print(f"| {label} | {' | '.join('{:.3f} / {:.3f}'.format(*cell) for cell in cells)} |", flush=True)

    def named(self, weights):
        return {name: round(float(weight), 2) for name, weight in zip(self.names, weights, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--write", action="store_true", help="keep the weights, and those with each life left out")
    parser.add_argument("--worth", action="store_true", help="also fit without each kind of signal")
    args = parser.parse_args()
    problem = Problem(scopes.cases(args.data, CachedEmbedder()))
    weights = problem.fit()
    print(problem.named(weights))
    if args.write:
        (Path(rank.__file__).parent / "fitted" / "weights.json").write_text(
            json.dumps(problem.named(weights), indent=1) + "\n"
        )
        left_out = {name: problem.named(problem.fit([name], start=weights)) for name in sorted(set(problem.sets))}
        LEFT_OUT.write_text(json.dumps(left_out))
    print("\n| top 5 / top 20 | public conversations | lives | implicit needs and projects |\n|---|---|---|---|")
    problem.row("fitted on everything", lambda fold: weights)
    problem.row("left out of the fit", lambda fold: problem.fit(fold, start=weights))
    for kind, names in KINDS.items() if args.worth else ():
        problem.row(f"without {kind}", lambda fold, names=names: problem.fit(fold, names, weights))


if __name__ == "__main__":
    main()
