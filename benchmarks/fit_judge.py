"""Fit what judges statements: the words' weights, and the default embedder's linear maps.

python benchmarks/fit_judge.py

Run it after changing the examples, the cues, the topics or the default model. It fits on the library's own examples
and on the further ones in benchmarks/examples/. All are model-written and model-labelled.
"""

import base64
from collections import Counter
from pathlib import Path

import numpy as np
from cached_embedder import CachedEmbedder

from conversational.memory.embedding.identity import PROBE, pack
from conversational.recall.statements import judge
from conversational.recall.statements.cues import features_of
from conversational.recall.statements.topics import topics_named
from conversational.recall.terms import terms_in

FOLDER = Path(judge.__file__).parent
LEAST_USES = 3
PENALTY = 2.0


def examples(name):
    further = Path(__file__).parent / "examples" / name
    return judge.read_examples((FOLDER / name).read_text() + further.read_text())


def logistic(inputs, targets):
    """Newton's method, with a ridge penalty."""
    weights = np.zeros(inputs.shape[1], np.float32)
    for _ in range(7):
        chance = 1 / (1 + np.exp(-inputs @ weights))
        curvature = (inputs.T * (chance * (1 - chance))) @ inputs + PENALTY * np.eye(len(weights), dtype=np.float32)
        weights -= np.linalg.solve(curvature, inputs.T @ (chance - targets) + PENALTY * weights)
    return weights


def fit_words(statements):
    features = [features_of(item.text, topics_named(item.text, terms_in(item.text))) for item in statements]
    names = sorted(name for name, uses in Counter(n for found in features for n in found).items() if uses >= LEAST_USES)
    columns = {name: column for column, name in enumerate(names)}
    inputs = np.zeros((len(statements), len(names)), np.float32)
    for row, found in enumerate(features):
        inputs[row, [columns[name] for name in found if name in columns]] = 1
    levels = np.array([int(item.level) for item in statements])
    lasting, essential = (logistic(inputs, np.float32(levels >= level)) for level in (1, 2))
    rows = [
        f"{name}\t{first:.2f}\t{second:.2f}\n"
        for name, first, second in zip(names, lasting, essential, strict=True)
        if max(abs(first), abs(second)) >= 0.15 or name.startswith("[")
    ]
    head = (
        "# Written by benchmarks/fit_judge.py. A feature, and what it adds to the log-odds of lasting and essential.\n"
    )
    (FOLDER / "word_weights.tsv").write_text(head + "".join(rows))
    print(f"{len(rows)} weights of words")


def main():
    statements, embedder = examples("statements.tsv"), CachedEmbedder()
    fit_words(statements)
    fitted = judge.Judge.fit(embedder.embed_documents, statements, examples("requests.tsv"))
    (FOLDER / "default_judge.json").write_text(fitted.dumps() + "\n")
    (FOLDER / "default_probe.txt").write_bytes(base64.encodebytes(pack(embedder.embed_query(PROBE))))


if __name__ == "__main__":
    main()
