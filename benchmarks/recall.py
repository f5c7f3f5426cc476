"""How much of the labelled evidence does `search` bring back? docs/benchmarks.md gives the method.

python benchmarks/recall.py --data DIR [--index chroma] [--location postgresql://...]
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import conversations
import numpy as np
from cached_embedder import CachedEmbedder

from conversational import VectorMemory
from conversational.recall.terms import terms_in


class Baselines:
    """Plain cosine and plain BM25 over whole messages. The embedder reads a message's first 256 tokens."""

    def __init__(self, lines, embedder):
        self.ids, self.embedder = [line.id for line in lines], embedder
        texts = [f"{line.name}: {line.text}" if line.name else line.text for line in lines]
        self.vectors = embedder.embed_documents(texts)
        self.counts = [Counter(terms_in(text)) for text in texts]
        lengths = np.array([counts.total() for counts in self.counts])
        self.damping = 1.2 * (0.25 + 0.75 * lengths / lengths.mean())

    def rankings(self, question):
        cosines = self.vectors @ self.embedder.embed_query(question)
        bm25 = np.zeros(len(self.ids))
        for term in set(terms_in(question)):
            tf = np.array([counts[term] for counts in self.counts])
            df = np.count_nonzero(tf)
            bm25 += np.log(1 + (len(tf) - df + 0.5) / (df + 0.5)) * tf / (tf + self.damping)
        by_cosine = np.argsort(-cosines)[:20]
        return {
            "cosine, cut at 0.5": [self.ids[row] for row in by_cosine if cosines[row] >= 0.5],
            "cosine": [self.ids[row] for row in by_cosine],
            "BM25": [self.ids[row] for row in np.argsort(-bm25)[:20]],
        }


def cell(pairs):
    return "{:.3f} / {:.3f}".format(*np.mean(pairs, axis=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder with locomo/, realtalk/ or beam/ in it")
    parser.add_argument("--location", help="an empty memory to use instead of an in-process one")
    parser.add_argument("--index", default="exact")
    args = parser.parse_args()

    embedder = CachedEmbedder()
    scores, by_kind = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    tokens, stray = defaultdict(list), defaultdict(list)
    with VectorMemory(args.location, embedder=embedder, index=args.index) as memory:
        for chat in conversations.read(args.data):
            chat.add_to(memory)
            memory.flush()
            baselines = Baselines(chat.lines, embedder)
            for question in chat.questions:
                found = {name: (ids[:5], ids) for name, ids in baselines.rankings(question.text).items()}
                found["conversational"] = [
                    [hit.message.id for hit in memory.search(question.text, session_id=chat.id, limit=k)]
                    for k in (5, 20)
                ]
                for name, lists in found.items():
                    shares = [len(question.evidence.intersection(ids)) / len(question.evidence) for ids in lists]
                    scores[name][chat.dataset].append(shares)
                by_kind[chat.dataset, question.kind].append(scores["conversational"][chat.dataset][-1])
                tokens[chat.dataset].append(memory.recall(question.text, session_id=chat.id).tokens)
            stray[chat.dataset] += [
                len(memory.search(question, session_id=chat.id)) for question in conversations.UNRELATED
            ]

    sets = list(tokens)
    print(f"| recall@5 / recall@20 | {' | '.join(sets)} | mean |\n{'|---' * (len(sets) + 2)}|")
    for name, of_set in scores.items():
        means = [np.mean(of_set[dataset], axis=0) for dataset in sets]
        print(f"| {name} | {' | '.join(cell([mean]) for mean in means)} | {cell(means)} |")
    for label, values, digits in (("context tokens per turn", tokens, 0), ("hits for an unrelated question", stray, 2)):
        means = [np.mean(values[dataset]) for dataset in sets]
        print(f"| {label} | {' | '.join(f'{mean:.{digits}f}' for mean in [*means, np.mean(means)])} |")
    print("\n| set | question type | questions | recall@5 / recall@20 |\n|---|---|---|---|")
    for (dataset, kind), pairs in sorted(by_kind.items()):
        print(f"| {dataset} | {kind} | {len(pairs)} | {cell(pairs)} |")


if __name__ == "__main__":
    main()
