"""Does memory improve a real model's answers? Token F1 through the wrapped agent, at any OpenAI-compatible endpoint.

python benchmarks/answers.py --data DIR --model NAME --base-url URL [--sample 40]
"""

import argparse
import os
import random
import re
from collections import Counter
from pathlib import Path

import conversations
import numpy as np
from cached_embedder import CachedEmbedder
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from conversational import VectorMemory, with_memory

SETTINGS = {
    "no memory": {"enabled": False},
    "recent only": {"long_term_messages": 0},
    **{f"full recall, placement={placement}": {"placement": placement} for placement in ("exchange", "user", "system")},
}


def token_f1(answer, expected):
    said, wanted = (Counter(re.findall(r"\b(?!(?:a|an|the)\b)\w+", text.lower())) for text in (answer, expected))
    return 2 * (said & wanted).total() / max(said.total() + wanted.total(), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-url")
    parser.add_argument("--set", default="LoCoMo", choices=["LoCoMo", "REALTALK"], help="these have short answers")
    parser.add_argument("--sample", type=int, default=40)
    args = parser.parse_args()

    key = os.environ.get("OPENAI_API_KEY", "none")
    model = ChatOpenAI(model=args.model, base_url=args.base_url, api_key=key, temperature=0, max_tokens=24)
    agent = create_agent(model, system_prompt="Answer the question in a few words.")
    chats = [chat for chat in conversations.read(args.data) if chat.dataset == args.set]
    sample = random.Random(0).sample(
        [(chat.id, question) for chat in chats for question in chat.questions], args.sample
    )
    with VectorMemory(embedder=CachedEmbedder()) as memory:
        for chat in chats:
            chat.add_to(memory)
        memory.flush()
        print("| memory | token F1 | standard error |\n|---|---|---|")
        for label, options in SETTINGS.items():
            wrapped, scores = with_memory(agent, memory, **options), []
            for session_id, question in sample:
                result = wrapped.invoke({"messages": [("user", question.text)], "session_id": session_id})
                scores.append(token_f1(result["messages"][-1].text, question.answer))
                if result["memory_report"]["stored"]:
                    memory.undo(session_id)
            print(f"| {label} | {np.mean(scores):.3f} | {np.std(scores) / len(scores) ** 0.5:.3f} |", flush=True)


if __name__ == "__main__":
    main()
