"""A model takes notes on a life, answers its questions from the real prompts, and judges the answers.

python benchmarks/answers.py --data DIR --only NAME ... (--model NAME [--base-url URL] | --exchange FOLDER)

With --exchange, each prompt is written to a .prompt file, and the reply is awaited in the .reply file beside it.
Replies that are there already are used again. docs/benchmarks.md gives the method.
"""

import argparse
import hashlib
import os
import random
import re
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lives
from answerable import asker
from cached_embedder import CachedEmbedder
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI

from conversational import VectorMemory
from conversational.recall.tokens import count_tokens

SETTINGS = {"no memory": {"enabled": False}, "defaults": {}, "profile": {"profile": True}, "notes": {"profile": True}}
ANSWERING = "You are this user's assistant. Answer briefly, and say which of the facts you know about them you went by."
JUDGING = """A user asked an assistant something. Judge each numbered {kind} against the evidence from their history.
Reply with one word for each, in order:
right: it {test} every needed fact, in any words, and gives nothing outdated as current;
outdated: it gives, or goes by, an outdated value as if it were current;
lacking: anything else."""

_scratch = tempfile.TemporaryDirectory()


class Model:
    """Counts calls and tokens by stage."""

    def __init__(self, args):
        self.folder, self.used = args.exchange, defaultdict(Counter)
        if not self.folder:
            key = os.environ.get("OPENAI_API_KEY", "none")
            self.client = ChatOpenAI(
                model=args.model, base_url=args.base_url, api_key=key, temperature=0, max_tokens=900
            )

    def ask(self, stage, messages):
        prompt = "\n\n".join(f"[{message.type}]\n{message.text}" for message in messages)
        reply = self._exchange(stage, prompt) if self.folder else self.client.invoke(messages).text
        self.used[stage].update(calls=1, read=count_tokens(prompt), written=count_tokens(reply))
        return reply

    def ask_all(self, requests):
        with ThreadPoolExecutor(len(requests) if self.folder else 4) as pool:
            return list(pool.map(lambda request: self.ask(*request), requests))

    def _exchange(self, stage, prompt):
        path = self.folder / stage.replace(" ", "-") / f"{hashlib.sha256(prompt.encode()).hexdigest()[:8]}.prompt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prompt)
        while not path.with_suffix(".reply").exists():
            time.sleep(0.3 if stage.endswith("noting") else 3)
        return path.with_suffix(".reply").read_text()


def take_notes(life, model, embedder):
    """The life is stored first, so that the batches, and so the prompts, are the same in every run."""
    location = Path(_scratch.name) / f"{life.user_id}.db"
    with VectorMemory(location, embedder=embedder) as memory:
        life.add_to(memory)
    writer = RunnableLambda(lambda messages: model.ask(f"{life.user_id} noting", messages))
    memory = VectorMemory(location, embedder=embedder, notes=writer)
    memory.take_notes()
    is_complete = memory.flush()
    used, turns = model.used[f"{life.user_id} noting"], sum(len(session["turns"]) for session in life.sessions)
    facts = [note for note in memory.notes(user_id=life.user_id, replaced=True) if note.kind == "fact"]
    per_100 = ", ".join(f"{100 * count / turns:,.0f} {name}" for name, count in used.items())
    replaced = sum(bool(fact.replaced_by) for fact in facts)
    print(f"{life.user_id}: {len(facts)} facts, {replaced} replaced; complete: {is_complete}; for 100 turns: {per_100}")
    return memory


def judging(life, question, kind, texts):
    said = [
        (session["days_ago"], text) for session in life.sessions for turn in session["turns"] for text in turn
    ]  # fmt: skip

    def evidence(phrases):
        found = [(phrase, days, text) for phrase in phrases for days, text in said if phrase in text][:2]
        return " / ".join(f"{phrase!r}, in {text[:300]!r} ({days} days ago)" for phrase, days, text in found)

    lines = [f"Asked: {' / '.join([*question.before, question.question])}"]
    lines += [f"Needed: {evidence(group)}" for group in question.needs]
    lines += [f"Outdated: {evidence(question.stale)}"] if question.stale else []
    lines += [f"{number}. {text}" for number, text in enumerate(texts, 1)]
    instructions = JUDGING.format(kind=kind, test="states or respects" if kind == "answer" else "holds")
    return f"{life.user_id} judging", [SystemMessage(instructions), HumanMessage("\n".join(lines))]


def score(life, model, embedder):
    """For each setting, and for the notes' prompts on whole histories: each question's kind and verdict."""
    plain, noted = VectorMemory(embedder=embedder), take_notes(life, model, embedder)
    life.add_to(plain)
    plain.flush()
    prompts = {
        (label, number): asker(noted if label == "notes" else plain, options)(life, question)[0]
        for label, options in SETTINGS.items()
        for number, question in enumerate(life.questions)
    }
    noted.close()
    requests = [(f"{life.user_id} {label}", [SystemMessage(ANSWERING), *p]) for (label, _), p in prompts.items()]
    answers = dict(zip(prompts, model.ask_all(requests), strict=True))

    requests, judged = [], []
    for number, question in enumerate(life.questions):
        labels = random.Random(number).sample(list(SETTINGS), len(SETTINGS))  # The judge is not told which is which.
        requests.append(judging(life, question, "answer", [answers[label, number] for label in labels]))
        judged.append((question, labels))
        if question.kind == "whole":
            requests.append(judging(life, question, "prompt", [prompts["notes", number][0].text]))
            judged.append((question, ["notes, the prompt itself"]))
    verdicts = defaultdict(list)
    for (question, labels), reply in zip(judged, model.ask_all(requests), strict=True):
        for label, word in zip(labels, re.findall("right|outdated|lacking", reply.lower()), strict=True):
            verdicts[label].append((question.kind, word))
    return verdicts


def share(verdicts, word, kind=None):
    words = [verdict for of_kind, verdict in verdicts if kind in (None, of_kind)]
    return f"{words.count(word)} of {len(words)}" if words else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", default=[lives.HELD_OUT])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model")
    source.add_argument("--exchange", type=Path)
    parser.add_argument("--base-url")
    parser.add_argument("--notes-only", type=int, metavar="SESSIONS", help="note so many sessions, and print the notes")
    args = parser.parse_args()

    model, embedder = Model(args), CachedEmbedder()
    for life in (life for life in lives.read(args.data) if life.dataset in args.only):
        if args.notes_only:
            life.sessions = life.sessions[: args.notes_only]
            print(take_notes(life, model, embedder).notes(user_id=life.user_id, replaced=True))
            continue
        verdicts = score(life, model, embedder)
        print("| memory | right | changed facts given as outdated | whole-history questions right |\n|---|---|---|---|")
        for label in (*SETTINGS, "notes, the prompt itself"):
            found = verdicts[label]
            cells = share(found, "right"), share(found, "outdated", "changed"), share(found, "right", "whole")
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
