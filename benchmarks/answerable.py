"""Does the model's prompt hold what the answer needs, in a new session? docs/benchmarks.md gives the method.

python benchmarks/answerable.py [--data DIR] [--embedder NAME] [--only NAME ...] [--left-out] [--kinds]
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import conversations
import lives
import numpy as np
import sittings
from cached_embedder import CACHE, CachedEmbedder

from conversational import VectorMemory, compare
from conversational.recall.rank import fitted_weights

SETTINGS = {"defaults": {}, "`profile=550`": {"profile": 550}, "`profile=True`": {"profile": True}}


def outcomes_of(memory, life, options):
    """What `compare` finds for each question. The turns before a follow-up are stored, and then forgotten."""
    for question in life.questions:
        ids = {"session_id": "asking", "user_id": life.user_id}
        for text in question.before:
            memory.add([("user", text), ("assistant", "Let me see.")], **ids)
        yield from compare(memory, [vars(question)], {"only": options}, progress=lambda *_: None, **ids)._outcomes
        memory.forget(session_id="asking")


def measures_of(outcome, life):
    """Whether it is answerable, whether it is misled, its tokens, and whether it has a secret."""
    secrets = [rf"(?<![\w.-]){re.escape(secret)}(?![\w-])" for secret in life.secrets]
    return not outcome.lacking, outcome.is_misled, outcome.tokens, any(re.search(s, outcome.prompt) for s in secrets)


def junk_of(memory, life):
    """For each quotation in the profiles of general questions, whether it holds nothing lasting."""
    for question in conversations.UNRELATED:
        for hit in memory.recall(question, session_id="asking", user_id=life.user_id, profile=True).profile:
            if hit.reason != "end of the last session":
                yield not any(phrase in hit.excerpt for phrase in life.lasting)
    memory.forget(session_id="asking")


def evidence_of(memory, history):
    """For each question, the share of its evidence that is quoted, and the tokens."""
    for question in history.replay(memory):
        recall = memory.recall(question.text, session_id="asking", user_id=history.user_id, profile=True)
        hits = [*recall.relevant, *recall.profile]
        quoted = {hit.message.id for hit in [*hits, *(hit.partner for hit in hits if hit.partner)]}
        yield len(question.evidence & quoted) / len(question.evidence), recall.tokens
    memory.forget(session_id="asking")


def cell(outcomes):
    answerable, misled, tokens, secrets = np.array(outcomes).T
    leaked = f", **{secrets.sum():.0f} with a secret**" if secrets.any() else ""
    return f"{answerable.mean():.2f} at {tokens.mean():,.0f} tokens, {misled.sum():.0f} misled{leaked}"


def print_table(title, outcomes, junk):
    print(f"\n| {title} | questions | {' | '.join(SETTINGS)} |{' junk |' * bool(junk)}")
    print("|---" * (len(SETTINGS) + 2 + bool(junk)) + "|")
    for name, by_setting in outcomes.items():
        cells = [name, str(len(by_setting["defaults"])), *map(cell, by_setting.values())]
        if junk:
            cells.append(f"{np.mean(junk[name]):.0%}" if junk.get(name) else "")
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with lives/, prefeval/, realmem/ or locomo_plus/ in it")
    parser.add_argument("--embedder", default="local", help="as in VectorMemory, or 'none'")
    parser.add_argument("--left-out", action="store_true", help="with fit_scorer.py's weights that have not seen each")
    parser.add_argument("--only", nargs="+", help="the lives or sets to score")
    parser.add_argument("--kinds", action="store_true", help="also by kind of question")
    args = parser.parse_args()

    embedder = CachedEmbedder(args.embedder) if args.embedder in ("local", "multilingual") else args.embedder
    left_out = json.loads((CACHE / "weights_left_out.json").read_text()) if args.left_out else {}
    by_life, by_kind = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    junk, evidence = defaultdict(list), defaultdict(list)
    with VectorMemory(embedder=None if embedder == "none" else embedder) as memory:
        for life in lives.read(args.data):
            if args.only and life.dataset not in args.only:
                continue
            fitted_weights().update(left_out.get(life.dataset, {}))
            life.add_to(memory)
            memory.flush()
            rows = [life.dataset] if life.dataset == "PrefEval" else [life.dataset, "all lives"]
            for quotation in junk_of(memory, life) if life.lasting else ():
                for row in rows:
                    junk[row].append(quotation)
            for label, options in SETTINGS.items():
                for question, outcome in zip(life.questions, outcomes_of(memory, life, options), strict=True):
                    kinds = [question.kind] + [f"action: {life.dataset}"] * (question.kind == "action")
                    for table, row in [*((by_kind, kind) for kind in kinds), *((by_life, row) for row in rows)]:
                        table[row][label].append(measures_of(outcome, life))
        for history in sittings.read(args.data) if args.data else ():
            if not args.only or history.dataset in args.only:
                fitted_weights().update(left_out.get(history.dataset, {}))
                evidence[history.dataset] += evidence_of(memory, history)
    print_table("answerable", dict(sorted(by_life.items(), key=lambda row: row[0] in ("all lives", "PrefEval"))), junk)
    if args.kinds:
        print_table("kind of question", by_kind, {})
    for name, outcomes in evidence.items():
        share, tokens = np.mean(outcomes, axis=0)
        print(f"\n{name}: {share:.2f} of the evidence for {len(outcomes)} questions, at {tokens:,.0f} tokens")


if __name__ == "__main__":
    main()
