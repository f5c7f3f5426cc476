"""How many credentials are masked, and how much else.

python benchmarks/credentials.py [--data DIR] [--show]
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import conversations
import lives
import sittings

from conversational.credentials import find_secrets, mask

EXAMPLES = Path(__file__).parent / "examples"


def public_messages(folder):
    for chat in conversations.read(folder):
        yield from ((chat.dataset, line.text) for line in chat.lines)
    for history in sittings.read(folder):
        if history.dataset == "RealMem":
            yield from ((history.dataset, line.text) for sitting in history.sittings for line in sitting.lines)
    turns = (
        turn for life in lives.read(folder) if life.dataset == "PrefEval" for s in life.sessions for turn in s["turns"]
    )
    yield from (("PrefEval", text) for text in {text for turn in turns for text in turn})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with the public chats")
    parser.add_argument("--show", action="store_true", help="print each mistake, except on what is held out")
    args = parser.parse_args()

    print("| examples | credentials masked | other texts changed |\n|---|---|---|")
    for path in sorted(EXAMPLES.glob("credentials*.jsonl")):
        examples = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        missed = [(secret, e["text"]) for e in examples for secret in e["secrets"] if secret in mask(e["text"])]
        plain = [example["text"] for example in examples if not example["secrets"]]
        alarms = [mask(text) for text in plain if mask(text) != text]
        total = sum(len(example["secrets"]) for example in examples)
        print(f"| {path.stem} | {total - len(missed)} of {total} | {len(alarms)} of {len(plain)} |")
        if args.show and lives.HELD_OUT not in path.stem:
            print(*missed, *alarms, sep="\n")

    messages, changed = Counter(), Counter()
    for dataset, text in public_messages(args.data) if args.data else ():
        secrets = find_secrets(text)
        messages[dataset] += 1
        changed[dataset] += bool(secrets)
        for start, end, kind in secrets if args.show else ():
            print(kind, repr(text[max(0, start - 50) : start]), repr(text[start:end][:60]))
    for dataset, count in messages.items():
        print(f"| {dataset} | | {changed[dataset]} of {count:,} |")


if __name__ == "__main__":
    main()
