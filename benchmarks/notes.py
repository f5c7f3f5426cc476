"""A model takes notes on a life, and a reader judges whether each question's prompt holds what is needed.

python benchmarks/notes.py --data DIR --only NAME ... (--model NAME [--base-url URL] | --exchange FOLDER)

With --exchange, each prompt is written to a .prompt file, and the reply is awaited in the .reply file beside it.
Replies that are there already are used again. docs/benchmarks.md gives the method.
"""

import argparse
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lives
from answerable import outcomes_of
from cached_embedder import CachedEmbedder
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI

from conversational import VectorMemory
from conversational.memory.notes import linking, noting
from conversational.recall.tokens import count_tokens

JUDGING = """A user asked an assistant something. Judge the assistant's memory, below, against the evidence from their \
history. Reply with one word:
right: the memory holds every needed fact, in any words or language, and a reader would not take an outdated one for \
current;
outdated: a reader of it would take an outdated value for current;
lacking: anything else."""


class Model:
    """Counts calls and tokens by stage."""

    def __init__(self, args):
        self.folder, self.used = args.exchange, defaultdict(Counter)
        if self.folder:
            noting.MODEL_SECONDS = float("inf")
        else:
            key = os.environ.get("OPENAI_API_KEY", "none")
            self.client = ChatOpenAI(model=args.model, base_url=args.base_url, api_key=key, temperature=0)

    def ask(self, stage, messages):
        if self.folder:
            path = self.post(stage, messages).with_suffix(".reply")
            while not path.exists() or not (reply := path.read_text()):
                time.sleep(1)
        else:
            reply = self.client.invoke(messages).text
        read = sum(count_tokens(message.text) for message in messages)
        self.used[stage].update(calls=1, read=read, written=count_tokens(reply))
        return reply

    def post(self, stage, messages):
        prompt = "\n\n".join(f"[{message.type}]\n{message.text}" for message in messages)
        path = self.folder / stage / f"{hashlib.sha256(prompt.encode()).hexdigest()[:8]}.prompt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prompt)
        return path


def post_every_batch(life, model, location, embedder):
    """So that they can be answered side by side. What a batch's call sees depends on no other call."""

    def post(messages):
        model.post(f"{life.user_id}-writing", messages)
        return '{"facts": [], "summary": ""}'

    copy = shutil.copy(location, location.with_suffix(".copy"))
    with VectorMemory(copy, embedder=embedder, notes=RunnableLambda(post)) as memory:
        memory.take_notes()


def noted_memory(life, model, location, embedder):
    def ask(messages):
        return model.ask(f"{life.user_id}-{'linking' if messages[0].text == linking.TASK else 'writing'}", messages)

    memory = VectorMemory(location, embedder=embedder, notes=RunnableLambda(ask))
    memory.take_notes()
    facts = [note for note in memory.notes(user_id=life.user_id, replaced=True) if note.kind == "fact"]
    print(f"{life.user_id}: {len(facts)} facts, {sum(bool(fact.replaced_by) for fact in facts)} replaced")
    turns = sum(len(session["turns"]) for session in life.sessions)
    for stage in ("writing", "linking"):
        used = model.used[f"{life.user_id}-{stage}"]
        print(f"{stage}, for 100 turns: " + ", ".join(f"{100 * n / turns:,.0f} {name}" for name, n in used.items()))
    return memory


def judging(life, question, prompt):
    said = [(session["days_ago"], text) for session in life.sessions for turn in session["turns"] for text in turn[:2]]

    def evidence(phrases):
        found = [(phrase, days, text) for phrase in phrases for days, text in said if phrase in text][:2]
        return " / ".join(
            f"{phrase!r}, in {text[max(0, text.index(phrase) - 150) :][:350]!r} ({days} days ago)"
            for phrase, days, text in found
        )

    lines = [f"Asked: {' / '.join([*question.before, question.question])}"]
    lines += [f"Needed: {evidence(group)}" for group in question.needs]
    lines += [f"Outdated: {evidence(question.stale)}"] if question.stale else []
    return [SystemMessage(JUDGING), HumanMessage("\n".join([*lines, prompt]))]


def score(life, model, folder, embedder):
    """With and without notes: each question, its verdict and its tokens. The reader is not told which is which."""
    location = folder / f"{life.user_id}.db"
    with VectorMemory(location, embedder=embedder) as memory:
        life.add_to(memory)
        memory.flush()
        asked = {"the profile": list(outcomes_of(memory, life, {"profile": True}))}
    if model.folder:
        post_every_batch(life, model, location, embedder)
    with noted_memory(life, model, location, embedder) as memory:
        asked["with notes"] = list(outcomes_of(memory, life, {"profile": True}))

    def judge(question, outcome):
        reply = model.ask(f"{life.user_id}-judging", judging(life, question, outcome.prompt))
        return question, re.search("right|outdated|lacking", reply.lower())[0], outcome.tokens

    with ThreadPoolExecutor(2 * len(life.questions) if model.folder else 4) as pool:
        judged = {label: pool.map(judge, life.questions, turns) for label, turns in asked.items()}
        return {label: list(verdicts) for label, verdicts in judged.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", default=[lives.HELD_OUT])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model")
    source.add_argument("--exchange", type=Path)
    parser.add_argument("--base-url")
    parser.add_argument("--embedder", default="local", choices=["local", "multilingual"])
    args = parser.parse_args()

    model = Model(args)
    for life in (life for life in lives.read(args.data) if life.dataset in args.only):
        with tempfile.TemporaryDirectory() as folder:
            scores = score(life, model, Path(folder), CachedEmbedder(args.embedder))
        for label, verdicts in scores.items():
            words, tokens = [word for _, word, _ in verdicts], sum(tokens for *_, tokens in verdicts) / len(verdicts)
            print(
                f"{label}: {words.count('right')} of {len(words)} right, {words.count('outdated')} outdated,", end=" "
            )
            print(f"at {tokens:,.0f} tokens")
            for question, word, _ in verdicts:
                if word != "right":
                    print(f"  {word}, {question.kind}: {question.question}", flush=True)


if __name__ == "__main__":
    main()
