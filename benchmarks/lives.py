"""Read lives: one user's dated sessions, and what they then ask. docs/benchmarks.md gives the format."""

import json
import random
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from langchain_core.messages import AIMessage, ToolMessage

OWN_LIVES = Path(__file__).parent / "lives"
# Lives whose names start so are kept out of all fitting and tuning.
HELD_OUT = "held_out"


@dataclass
class Question:
    question: str
    needs: list[list[str]]
    kind: str = "preference"
    before: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)


@dataclass
class Life:
    dataset: str
    user_id: str
    sessions: list[dict]
    questions: list[Question]
    # A phrase from each sentence of the user's that is worth keeping, and the credentials that they pasted.
    lasting: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)

    @property
    def is_held_out(self) -> bool:
        return self.dataset.startswith(HELD_OUT)

    def add_to(self, memory) -> None:
        noon = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0)
        for number, session in enumerate(self.sessions):
            for position, turn in enumerate(session["turns"]):
                memory.add(
                    messages_of(*turn),
                    session_id=f"{self.user_id}-{number}",
                    user_id=self.user_id,
                    at=noon - timedelta(days=session["days_ago"], minutes=-2 * position),
                )


def messages_of(said: str, reply: str, calls: list[dict] = ()) -> list:
    messages = [("user", said)]
    for number, call in enumerate(calls):
        made = {"name": call["tool"], "args": call["args"], "id": f"call_{number}"}
        result = call["result"] if isinstance(call["result"], str) else json.dumps(call["result"], ensure_ascii=False)
        messages += [AIMessage("", tool_calls=[made]), ToolMessage(result, tool_call_id=made["id"], name=made["name"])]
    return [*messages, ("assistant", reply)]


def _json(path: Path):
    return json.loads(path.read_text(encoding="utf-8-sig"))


def read(folder: Path | None) -> list[Life]:
    """The project's own lives, then those in the folder's `lives/` and `prefeval/`."""
    paths = sorted(OWN_LIVES.glob("*.json")) + (sorted(folder.glob("lives/*.json")) if folder else [])
    found = []
    for path in paths:
        life = _json(path)
        questions = [Question(**raw) for raw in life["questions"]]
        marks = life.get("lasting", []), life.get("secrets", [])
        found.append(Life(path.stem, path.stem, life["sessions"], questions, *marks))
    if folder and (folder / "prefeval").is_dir():
        found += _prefeval(folder / "prefeval")
    return found


def _prefeval(folder: Path, users: int = 10) -> list[Life]:
    """User n gets the nth usable chat of each topic, and all the unrelated chats."""
    topics = []
    for path in sorted(folder.glob("implicit_preference/persona-driven/*.json")):
        topics.append([usable for item in _json(path) if (usable := _preference_chat(item))])
    unrelated = []
    for chat in _json(folder / "filtered_inter_turns.json"):
        texts = [message["content"] for message in chat["conversation"]]
        unrelated.append(list(zip(texts[::2], texts[1::2], strict=False)))
    lives = []
    for number in range(users):
        own = [topic[number] for topic in topics if number < len(topic)]
        chats = [turns for turns, _ in own] + unrelated
        random.Random(number).shuffle(chats)
        sessions = [{"days_ago": 3 * (len(chats) - place), "turns": turns} for place, turns in enumerate(chats)]
        lives.append(Life("PrefEval", f"prefeval-{number}", sessions, [question for _, question in own]))
    return lives


def _preference_chat(item: dict) -> tuple[list, Question] | None:
    """The chat and its question, if one of the user's sentences has at least half of the preference's words."""

    def stems(text):
        return {word[:5] for word in re.findall(r"[a-z]{4,}", text.lower())}

    turns = [(turn["user"], turn["assistant"]) for turn in item["conversation"].values() if turn.get("assistant")]
    wanted = stems(item["preference"])
    sentences = [sentence for said, _ in turns for sentence in re.split(r"(?<=[.!?])\s+", said)]
    best = max(sentences, key=lambda sentence: len(stems(sentence) & wanted), default="")
    if 2 * len(stems(best) & wanted) < len(wanted):
        return None
    return turns, Question(item["question"], [[best]])
