"""Read LoCoMo, REALTALK and BEAM in their own formats. docs/benchmarks.md says where to get them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

# Model-written general-knowledge questions.
UNRELATED = [
    "What is the atomic mass of tungsten?",
    "Who was the third emperor of Rome?",
    "What is the capital of Mongolia?",
    "How many moons does Neptune have?",
    "When did the Ottoman Empire end?",
    "What is the boiling point of ethanol?",
    "Which enzyme breaks down starch?",
    "How deep is the Mariana Trench?",
    "Who discovered penicillin?",
    "What causes the northern lights?",
    "What is the square root of 1764?",
    "Which river flows through Baghdad?",
    "How do volcanoes form?",
    "What is the speed of sound in steel?",
    "Why did the dinosaurs go extinct?",
    "What is the currency of Paraguay?",
    "How many bones are in the human skull?",
    "Who signed the Magna Carta?",
    "What is the half-life of carbon-14?",
    "Which planet has the longest day?",
]


@dataclass
class Line:
    id: str
    role: str
    name: str | None
    text: str
    at: datetime


@dataclass
class Question:
    text: str
    evidence: set[str]
    kind: str
    answer: str


@dataclass
class Conversation:
    dataset: str
    id: str
    lines: list[Line]
    questions: list[Question]

    def add_to(self, memory) -> None:
        for line in self.lines:
            message = {"role": line.role, "content": line.text, "id": line.id, "name": line.name}
            memory.add([message], session_id=self.id, at=line.at)


def read(folder: Path) -> list[Conversation]:
    found = [*locomo(folder / "locomo"), *_realtalk(folder / "realtalk"), *_beam(folder / "beam")]
    if not found:
        raise SystemExit(f"No locomo/, realtalk/ or beam/ data in {folder}. See docs/benchmarks.md.")
    for conversation in found:
        known = {line.id for line in conversation.lines}
        for question in conversation.questions:
            question.evidence &= known
        conversation.questions = [q for q in conversation.questions if q.evidence]
    return found


def _json(path: Path):
    return json.loads(path.read_text(encoding="utf-8-sig"))


def _time(text: str, pattern: str) -> datetime:
    return datetime.strptime(text, pattern).replace(tzinfo=UTC)


def _sittings(chat: dict) -> list[str]:
    keys = [key for key in chat if re.fullmatch(r"session_\d+", key)]
    return sorted(keys, key=lambda key: int(key.split("_")[1]))


def _spoken(raw: dict, text: str, user: str, at: datetime) -> Line:
    if raw.get("blip_caption"):
        text += f" [shares {raw['blip_caption']}]"
    role = "user" if raw["speaker"] == user else "assistant"
    return Line(raw["dia_id"], role, raw["speaker"], text, at)


def _asked(raw: dict) -> Question:
    evidence = set(re.findall(r"D\d+:\d+", str(raw.get("evidence"))))
    return Question(raw["question"], evidence, f"category {raw['category']}", str(raw.get("answer")))


def locomo(folder: Path) -> Iterator[Conversation]:
    for path in sorted(folder.glob("locomo*.json")):
        for sample in _json(path):
            chat, lines = sample["conversation"], []
            for key in _sittings(chat):
                at = _time(chat[f"{key}_date_time"], "%I:%M %p on %d %B, %Y")
                lines += [_spoken(raw, raw["text"], chat["speaker_a"], at) for raw in chat[key]]
            questions = [_asked(raw) for raw in sample["qa"] if raw["category"] != 5]
            yield Conversation("LoCoMo", sample["sample_id"], lines, questions)


def _realtalk(folder: Path) -> Iterator[Conversation]:
    for path in sorted(folder.glob("Chat_*.json")):
        chat = _json(path)
        user = chat["name"]["speaker_1"]
        lines = [
            _spoken(raw, raw["clean_text"], user, _time(raw["date_time"], "%d.%m.%Y, %H:%M:%S"))
            for key in _sittings(chat)
            for raw in chat[key]
        ]
        yield Conversation("REALTALK", path.stem, lines, [_asked(raw) for raw in chat["qa"]])


def _leaves(value) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [] if value is None else [str(value)]


def _beam(folder: Path) -> Iterator[Conversation]:
    for path in sorted(folder.glob("*/chat.json")):
        lines, at = [], datetime(2000, 1, 1, tzinfo=UTC)
        for raw in (raw for batch in _json(path) for turn in batch["turns"] for raw in turn):
            if raw.get("time_anchor"):
                at = _time(raw["time_anchor"], "%B-%d-%Y")
            text = re.sub(r"\s*->->[^\n]*$", "", raw["content"])
            lines.append(Line(str(raw["id"]), raw["role"], None, text, at))
        probes = _json(path.parent / "probing_questions" / "probing_questions.json")
        questions = [
            Question(raw["question"], set(_leaves(raw.get("source_chat_ids"))), kind, str(raw.get("answer", "")))
            for kind, group in probes.items()
            for raw in group
        ]
        yield Conversation("BEAM", f"beam-{path.parent.name}", lines, questions)
