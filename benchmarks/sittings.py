"""Read RealMem and LoCoMo-Plus, whose questions are asked in a new session. docs/benchmarks.md gives the method."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import groupby
from pathlib import Path

import conversations
from conversations import Line, Question

_NUMBERS = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9}
_NUMBERS |= {"couple": 2, "few": 3, "several": 4}
_DAYS = {"day": 1, "week": 7, "month": 30, "year": 365}


@dataclass
class Sitting:
    """`questions` are asked before it is added."""

    lines: list[Line]
    questions: list[Question] = field(default_factory=list)


@dataclass
class History:
    dataset: str
    user_id: str
    sittings: list[Sitting]

    def replay(self, memory) -> Iterator[Question]:
        """Add the sittings, and give each question when its time has come."""
        for number, sitting in enumerate(self.sittings):
            if sitting.questions:
                memory.flush()
                yield from sitting.questions
            for at, lines in groupby(sitting.lines, lambda line: line.at):
                said = [{"role": line.role, "content": line.text, "id": line.id, "name": line.name} for line in lines]
                memory.add(said, session_id=f"{self.user_id}-{number}", user_id=self.user_id, at=at)


def read(folder: Path) -> list[History]:
    return [*_realmem(folder / "realmem"), *_locomo_plus(folder)]


def _json(path: Path):
    return json.loads(path.read_text(encoding="utf-8-sig"))


def _realmem(folder: Path) -> Iterator[History]:
    for path in sorted(folder.glob("*.json")):
        sittings, source_of = [], {}
        for number, raw in enumerate(_json(path)["dialogues"]):
            at, turns = datetime.fromisoformat(raw["current_time"][:10]).replace(tzinfo=UTC), raw["dialogue_turns"]
            lines = [
                Line(f"{number}:{place}", turn["speaker"].lower(), None, turn["content"], at)
                for place, turn in enumerate(turns)
            ]
            sittings.append(Sitting(lines))
            if turns[0].get("is_query") and len(turns) > 1:
                evidence = {source_of.get(used["content"]) for used in turns[1].get("memory_used") or ()}
                if evidence and None not in evidence:
                    sittings[-1].questions.append(Question(lines[0].text, evidence, turns[0]["category_name"], ""))
            for fact in raw.get("extracted_memory") or ():
                quoted = fact.get("source_content_snapshot")
                source_of[fact["content"]] = next((line.id for line in lines if quoted and quoted in line.text), None)
        yield History("RealMem", path.stem, sittings)


def _gap(text: str) -> timedelta:
    words = re.findall(r"[a-z]+", text.lower())
    count = next((_NUMBERS[word] for word in words if word in _NUMBERS), 1)
    return timedelta(days=count * next((days for unit, days in _DAYS.items() if unit in text), 30))


def _locomo_plus(folder: Path) -> Iterator[History]:
    """The cues are shared out over LoCoMo's chats. A is the user."""
    if not (path := folder / "locomo_plus" / "cues.json").is_file():
        return
    chats, cues = list(conversations.locomo(folder / "locomo")), _json(path)
    for number, chat in enumerate(chats):
        end, names = chat.lines[-1].at, {line.role: line.name for line in chat.lines}
        sittings = [Sitting(list(lines)) for _, lines in groupby(chat.lines, lambda line: line.at)]
        questions = []
        for place, cue in enumerate(cues[number :: len(chats)]):
            lines = []
            for speaker, text in re.findall(r"^([AB]): *(.+)", cue["cue_dialogue"], re.MULTILINE):
                role = "user" if speaker == "A" else "assistant"
                lines.append(Line(f"cue{place}:{len(lines)}", role, names[role], text, end - _gap(cue["time_gap"])))
            if evidence := {line.id for line in lines if line.role == "user"}:
                sittings.append(Sitting(lines))
                questions.append(Question(cue["trigger_query"].removeprefix("A: "), evidence, cue["relation_type"], ""))
        sittings.sort(key=lambda sitting: sitting.lines[0].at)
        yield History("LoCoMo-Plus", f"plus-{chat.id}", [*sittings, Sitting([], questions)])
