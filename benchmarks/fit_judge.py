"""Fit what is read off a sentence or a query, on the model-written examples in examples/.

pip install --group fitting
python benchmarks/fit_judge.py [--models local multilingual]

It writes conversational/recall/fitted/. Stored items hold what those models say, so raise `items.VERSION` after it.
"""

import argparse
import random
from pathlib import Path

import numpy as np
from cached_embedder import CachedEmbedder
from scipy import optimize, sparse, special

import conversational.recall
from conversational.embedders.base import PROBE
from conversational.recall.judge import JUDGED, RECOMMENDED, Example, Examples, Judge
from conversational.recall.terms import words_of
from conversational.recall.wording import BUCKETS, Intent, Traits, features_of

EXAMPLES = Path(__file__).parent / "examples"
FITTED = Path(conversational.recall.__file__).parent / "fitted"
TRAIT_RIDGE, INTENT_RIDGE, FOLDS = 0.03, 0.02, 5
# These are acted on from log-odds of 0. That is put where so many of the examples found are right, of those left out.
PRECISION = {"back": 0.4, "play": 0.9, "stop": 0.5, "suppose": 0.75, "polite": 0.88}
# How many of the examples come with the library, for other embedders.
PACKAGED_SENTENCES, PACKAGED_NEEDS = 1300, 600


def rows_of(path):
    return [line.split("\t") for line in path.read_text("utf-8").splitlines() if not line.startswith("#")]


def labelled_sentences():
    """Texts, and a column of labels for each of `Traits`."""
    rows = [row for path in sorted(EXAMPLES.glob("chats_*.tsv")) for row in rows_of(path)]
    labels = []
    for level, flags, _ in rows:
        flagged = [np.nan if flags == "?" else name in flags.split(",") for name in Traits._fields[2:]]
        if level != "0":  # What lasts is none of the rest, but for a change or a sentence that points back.
            flagged[2:] = [False] * len(flagged[2:])
        if "stop" in flags or "suppose" in flags:  # These use the same words, and are told apart by their own traits.
            flagged[Traits._fields.index("play") - 2] = np.nan
        labels.append([level != "0", level == "2", *flagged])
    texts = [row[2] for row in rows]
    for intent, text in rows_of(EXAMPLES / "intents.tsv"):
        asks = intent in ("period", "start", "assistant", "fact", "general", "followup")
        known = {"polite": intent == "polite", "play": False, "stop": False}
        known |= {"lasting": False, "always": False, "asks": True} if asks and text.endswith(("?", "？", "؟")) else {}
        texts.append(text)
        labels.append([known.get(name, np.nan) for name in Traits._fields])
    for _, earlier, later in rows_of(EXAMPLES / "changes.tsv"):
        texts += [earlier, later]
        for is_later in (False, True):
            known = {"lasting": True, "change": is_later, "polite": False}
            labels.append([known.get(name, np.nan) for name in Traits._fields])
    for request, remark in rows_of(EXAMPLES / "needs.tsv")[::2]:
        texts += [request, remark]
        for lasts in (False, True):
            labels.append([{"lasting": lasts, "polite": False}.get(name, np.nan) for name in Traits._fields])
    # Or any word or two that it has never seen would pass for a pleasantry.
    chance = random.Random(0)
    for text in chance.sample([row[2] for row in rows if row[0] == "1"], 1500):
        words = [word.strip(".,!?。") for word in text.split()] if " " in text else list(text[:-1])
        start = max(range(len(words)), key=lambda place: (len(words[place]), chance.random()))
        piece = (" " if " " in text else "").join(words[start : start + chance.choice((1, 1, 2))])
        texts.append(piece + chance.choice(("", ".")))
        labels.append([0 if name in ("polite", "asks", "stop") else np.nan for name in Traits._fields])
    return texts, np.array(labels, float)


def features(texts):
    found = [features_of(text, words_of(text)) for text in texts]
    values = np.concatenate([np.full(len(row), len(row) ** -0.5) for row in found])
    table = sparse.csr_matrix((values, np.concatenate(found), np.cumsum([0, *map(len, found)])), (len(texts), BUCKETS))
    return sparse.hstack([table, np.ones((len(texts), 1))]).tocsr()


def minimised(loss, shape):
    found = optimize.minimize(loss, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B", options={"maxiter": 150})
    return found.x.reshape(shape)


def logistic(inputs, labels):
    inputs, labels = inputs[~np.isnan(labels)], labels[~np.isnan(labels)]

    def loss(weights):
        odds = inputs @ weights
        value = (np.logaddexp(0, odds) - odds * labels).sum() + TRAIT_RIDGE / 2 * weights @ weights
        return value, inputs.T @ (special.expit(odds) - labels) + TRAIT_RIDGE * weights

    return minimised(loss, inputs.shape[1])


def calibration(odds, labels, precision):
    """The slope and the shift that make these log-odds true, or that put 0 at this precision."""
    if precision is None:
        return logistic(np.stack([odds, np.ones(len(odds))], axis=1), labels)
    order = np.argsort(-odds)
    is_precise = labels[order].cumsum() / np.arange(1, len(order) + 1) >= precision
    return 1.0, -odds[order][is_precise][-1]


def softmax(inputs, labels):
    def loss(flat):
        logs = special.log_softmax(inputs @ flat.reshape(-1, labels.shape[1]), axis=1)
        gradient = (inputs.T @ (np.exp(logs) - labels)).ravel() + INTENT_RIDGE * flat
        return INTENT_RIDGE / 2 * flat @ flat - (logs * labels).sum(), gradient

    return minimised(loss, (inputs.shape[1], labels.shape[1]))


def save_words_model(name, weights):
    step = np.float32(np.abs(weights[:-1]).max() / 127)
    rounded = (weights[:-1] / step).round().astype(np.int8)
    np.savez_compressed(FITTED / f"{name}.npz", weights=rounded, step=step, bias=weights[-1].astype(np.float32))


def fit_traits():
    """Returns the sentences that are labelled for lastingness, with what a fit on the others says of each."""
    texts, labels = labelled_sentences()
    inputs, weights, unseen = features(texts), [], np.zeros(labels.shape)
    fold = np.arange(len(texts)) // 20 % FOLDS  # Neighbours are often alike.
    print("| trait, on examples left out | precision | recall |\n|---|---|---|")
    for column, name in enumerate(Traits._fields):
        own = labels[:, column]
        for number in range(FOLDS):
            unseen[fold == number, column] = inputs[fold == number] @ logistic(
                inputs[fold != number], own[fold != number]
            )
        slope, shift = calibration(unseen[~np.isnan(own), column], own[~np.isnan(own)], PRECISION.get(name))
        unseen[:, column] = slope * unseen[:, column] + shift
        weights.append(slope * logistic(inputs, own))
        weights[-1][-1] += shift
        truth, said = own == 1, (unseen[:, column] > 0) & ~np.isnan(own)
        print(f"| {name} | {truth[said].mean():.2f} | {said[truth].mean():.2f} |", flush=True)
    save_words_model("traits", np.array(weights).T)
    judged = zip(texts, labels[:, : len(JUDGED)].tolist(), unseen[:, : len(JUDGED)].round(1).tolist(), strict=True)
    return [Example(*row) for row in judged if not np.isnan(row[1][0])]


def fit_intents():
    rows = rows_of(EXAMPLES / "intents.tsv")
    # Most of what people write is a task or a remark, at more length than those examples have.
    rows += [("advice", text) for text, _ in rows_of(EXAMPLES / "needs.tsv")[::6]]
    chats = [row for path in sorted(EXAMPLES.glob("chats_*.tsv")) for row in rows_of(path)]
    rows += [("tell", text) for level, _, text in chats if level == "1"][::20]
    labels = np.array([[intent == name for name in Intent._fields] for intent, _ in rows], float)
    save_words_model("intents", softmax(features([text for _, text in rows]), labels))


def package(examples):
    chance = random.Random(0)
    sentences = chance.sample(examples.sentences, PACKAGED_SENTENCES)
    rows = [[text, *(f"{value:g}" for value in (*labels, *odds))] for text, labels, odds in sentences]
    rows += chance.sample(examples.needs, PACKAGED_NEEDS)
    head = "# Model-written and model-labelled; drawn by benchmarks/fit_judge.py. Sentences, then pairs. See judge.py."
    (FITTED / "examples.tsv").write_text("\n".join([head, *map("\t".join, rows)]) + "\n", "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=RECOMMENDED, default=RECOMMENDED)
    args = parser.parse_args()
    fit_intents()
    changes = [(asked, said) for asked, *both in rows_of(EXAMPLES / "changes.tsv") for said in both]
    examples = Examples(fit_traits(), [*map(tuple, rows_of(EXAMPLES / "needs.tsv")), *changes])
    package(examples)
    for model in args.models:
        embedder, texts = CachedEmbedder(model), examples.texts()
        judge = Judge.fit(examples, dict(zip(texts, embedder.embed_documents(texts), strict=True)))
        np.savez_compressed(FITTED / f"{model}.npz", probe=embedder.embed_query(PROBE), **judge.arrays())
        print(f"{model}: the words weigh {judge.word_weights.round(2)}, and needs are trusted {judge.trust:.2f}")


if __name__ == "__main__":
    main()
