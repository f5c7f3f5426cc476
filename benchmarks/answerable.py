"""Does the model's prompt hold what the answer needs, in a new session? docs/benchmarks.md gives the method.

python benchmarks/answerable.py [--data DIR] [--embedder NAME] [--only NAME ...] [--kinds]
"""

import argparse
from collections import defaultdict
from pathlib import Path

import lives
import numpy as np
from cached_embedder import CachedEmbedder
from langchain.agents import create_agent

from conversational import VectorMemory, with_memory
from conversational.testing import StandInModel

SETTINGS = {"defaults": {}, "`profile=True`": {"profile": True}}


def prompt_for(memory, life, question, options):
    """The messages that the model gets for a question in a new session, and the turn's report."""
    model = StandInModel(reply=lambda messages: "Let me see.")
    chat = with_memory(create_agent(model), memory, **options)
    for text in (*question.before, question.question):
        result = chat.invoke({"messages": [("user", text)], "session_id": "asking", "user_id": life.user_id})
    memory.forget(session_id="asking")
    return model.prompts[-1], result["memory_report"]


def cell(outcomes):
    answerable, misled, tokens = np.array(outcomes).T
    return f"{answerable.mean():.2f} at {tokens.mean():,.0f} tokens, {misled.sum():.0f} misled"


def print_table(title, outcomes):
    print(f"| {title} | questions | {' | '.join(SETTINGS)} |\n{'|---' * (len(SETTINGS) + 2)}|")
    for name, by_setting in outcomes.items():
        print(f"| {name} | {len(by_setting['defaults'])} | {' | '.join(map(cell, by_setting.values()))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with lives/ or prefeval/ in it")
    parser.add_argument("--embedder", help="as in VectorMemory, or 'none'; by default the local one, cached")
    parser.add_argument("--only", nargs="+", help="the lives to score")
    parser.add_argument("--kinds", action="store_true", help="also by kind of question, without the held-out life")
    args = parser.parse_args()

    embedder = None if args.embedder == "none" else args.embedder or CachedEmbedder()
    by_life, by_kind = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    with VectorMemory(embedder=embedder) as memory:
        for life in lives.read(args.data):
            if args.only and life.dataset not in args.only:
                continue
            life.add_to(memory)
            memory.flush()
            for label, options in SETTINGS.items():
                for question in life.questions:
                    messages, report = prompt_for(memory, life, question, options)
                    prompt = "\n".join(message.text for message in messages)
                    outcome = question.is_answerable(prompt), question.is_misled(prompt), report["tokens"]
                    by_life[life.dataset][label].append(outcome)
                    if life.dataset != lives.HELD_OUT:
                        by_kind[question.kind][label].append(outcome)
    print_table("answerable", by_life)
    if args.kinds:
        print()
        print_table("kind of question", by_kind)


if __name__ == "__main__":
    main()
