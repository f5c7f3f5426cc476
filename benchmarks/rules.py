"""What each rule beside the scorer is worth, on lives that the scorer's weights have not seen.

    python benchmarks/fit_scorer.py --data DIR --write
    python benchmarks/rules.py --data DIR

It switches each off by patching the library's internals.
"""

import argparse
import json
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import conversations
import lives
import numpy as np
import sittings
from answerable import evidence_of, measures_of, outcomes_of
from cached_embedder import CACHE, CachedEmbedder

from conversational import VectorMemory
from conversational.recall.rank import fitted_weights

RULES = {
    "nothing": {},
    "later words": {"recall.updates._LINKED": 9},
    "related by topic": {"recall.hits._NEEDED": 99},
    "related as a neighbour": {"recall.hits._LENDS_FROM": 0.9999},
    "the margin for an action": {"recall.hits.HitChooser.is_worth_its_room": lambda *given: True},
    "partners": {"recall.hits.HitChooser._partner": lambda *given: None},
    "echoes": {"recall.hits.HitChooser._is_echo": lambda *given: False},
    "times and carrying on": {"recall.episodes.asks_about_a_time": lambda ranking: False, "memory.finding._RESUMES": 1},
    "what always holds": {"recall.profile._ALWAYS": 2},
    "the best passages": {"recall.profile._BEST_PASSAGES": 0},
    "pointing back": {"recall.profile._pointed_to": lambda *given: []},
    "later actions": {"recall.actions._IDS_FOLLOWED": 0},
    "more parts of a long result": {"recall.actions._WITH_ROOM": (), "recall.actions._WITHOUT_ROOM": ()},
    "near-repeats": {"recall.profile._NEAR_REPEAT": 1},
    "the bar for what is worth saying": {
        "recall.profile._WORTH": -99,
        "recall.profile._FEW": 1,
        "recall.profile._MORE_IF_PERSONAL": 0,
        "recall.profile._EVEN": -99,
    },
}


def switched_off(rule):
    patched = ExitStack()
    for target, value in RULES[rule].items():
        patched.enter_context(patch(f"conversational.{target}", value))
    return patched


def outcomes(memory, life, options):
    return [measures_of(outcome, life)[:2] for outcome in outcomes_of(memory, life, options)]


def junk(memory, life):
    for question in conversations.UNRELATED[:5] if life.lasting else ():
        recall = memory.recall(question, session_id=f"asking-{life.user_id}", user_id=life.user_id, profile=True)
        statements = [hit.excerpt for hit in recall.profile if hit.reason == "statement"]
        yield from (not any(phrase in text for phrase in life.lasting) for text in statements)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    left_out = json.loads((CACHE / "weights_left_out.json").read_text())
    scored = [life for life in lives.read(args.data) if life.dataset != "PrefEval"]
    print("| without | answerable / misled: the defaults | `profile=True` | junk |\n|---|---|---|---|")
    with VectorMemory(embedder=CachedEmbedder()) as memory:
        for life in scored:
            life.add_to(memory)
        memory.flush()
        for name in RULES:
            plain, with_profile, quoted = [], [], []
            with switched_off(name):
                for life in scored:
                    fitted_weights().update(left_out[life.dataset])
                    plain += outcomes(memory, life, {})
                    with_profile += outcomes(memory, life, {"profile": True})
                    quoted += junk(memory, life)
            cells = ["{} / {}".format(*np.sum(found, axis=0)) for found in (plain, with_profile)]
            print(f"| {name} | {' | '.join(cells)} | {np.mean(quoted):.0%} |", flush=True)
    print(f"\nOf {len(plain)} questions.")
    for name in ("nothing", "the best passages") if args.data else ():
        shares = defaultdict(list)
        with VectorMemory(embedder=CachedEmbedder()) as memory, switched_off(name):
            for history in sittings.read(args.data):
                fitted_weights().update(left_out[history.dataset])
                shares[history.dataset] += [share for share, _ in evidence_of(memory, history)]
        print(f"Without {name}:", ", ".join(f"{dataset} {np.mean(own):.2f}" for dataset, own in shares.items()))


if __name__ == "__main__":
    main()
