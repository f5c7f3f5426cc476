"""`compare`: does the prompt hold what each answer needs, and at what cost?"""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple
from uuid import uuid4

from conversational.comparing.comparison import Comparison, Outcome
from conversational.errors import InvalidInputError
from conversational.inputs import optional_id
from conversational.memory.memory import Id, Memory
from conversational.memory.previewing import preview
from conversational.memory.progress import Progress, reporting
from conversational.messages import text_of
from conversational.options import Options
from conversational.records import Recall

logger = logging.getLogger("conversational")

_EXAMPLE = "{'question': 'Where do I live?', 'needs': ['Leeds']}"


class _Question(NamedTuple):
    """It needs one phrase of each group."""

    text: str
    needs: list[list[str]]
    stale: list[str]


def compare(
    memory: Memory,
    questions: Iterable[Mapping[str, Any]],
    settings: Mapping[str, Mapping[str, Any]],
    *,
    user_id: Id | None = None,
    session_id: Id | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Put each question to the memory under each setting, as a turn would. It writes nothing, and calls no model.

    Args:
        memory: What is asked, such as `chat.memory`.
        questions: Dicts with a `question`; its `needs`, which are phrases that the prompt must hold, or lists of
            alternatives; and optionally `stale`, phrases that mislead without them.
        settings: By a name, options of `with_memory`.
        user_id: Who asks, in a new session unless `session_id` is given.
        session_id: The session that goes on.
        progress: Gets the recalls done and their total. Without it, a long run shows a bar.
    """
    if not isinstance(memory, Memory):
        raise InvalidInputError("compare needs the Memory itself. For a wrapped agent, pass chat.memory.")
    session, user = optional_id(session_id, "session_id"), optional_id(user_id, "user_id")
    if session is None and user is None:
        raise InvalidInputError("Say who asks: pass user_id, or session_id.")
    if session is None and memory._engine and not memory.sessions(user):
        logger.warning("compare was given a user_id that has no sessions. memory.sessions() lists those that exist.")
    asked, chosen, session = _questions(questions), _settings(settings), session or f"compare-{uuid4().hex}"

    def recall(question: _Question, options: Options, **more: Any) -> Recall:
        return preview(memory, question.text, options, session, user, **more)

    outcomes = []
    with reporting("Comparing", progress) as report:
        memory._wait_for_vectors()
        for name, options in chosen.items():
            recall(asked[0], options)  # What is loaded or fitted once is not timed.
            memory._wait_for_vectors()
            for question in asked:
                memory._forget_queries()
                started, recalled = time.perf_counter(), recall(question, options)
                ms = 1000 * (time.perf_counter() - started)
                prompt = "\n".join([recalled.text, *map(text_of, recalled.history)])
                lacking = [group for group in question.needs if not _holds_any(prompt, group)]
                is_misled = bool(lacking) and _holds_any(prompt, question.stale)

                def explain(phrase: str, question: _Question = question, options: Options = options) -> Recall:
                    return recall(question, options, explain=phrase)

                outcomes.append(Outcome(name, question.text, prompt, lacking, is_misled, recalled.tokens, ms, explain))
                report(len(outcomes), len(asked) * len(chosen))
    return Comparison(outcomes)


def _holds_any(prompt: str, phrases: Sequence[str]) -> bool:
    """The block quotes text as JSON, and the window does not."""
    return any(phrase in prompt or json.dumps(phrase, ensure_ascii=False)[1:-1] in prompt for phrase in phrases)


def _settings(given: object) -> dict[str, Options]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(item, Mapping) for item in given.values()):
        raise InvalidInputError("settings must be options by name, as in {'defaults': {}, 'more': {'profile': True}}.")
    return {name: Options.parse(options) for name, options in given.items()}


def _questions(given: object) -> list[_Question]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable) or not (items := list(given)):
        raise InvalidInputError(f"questions must be a list of dicts, such as [{_EXAMPLE}].")
    questions = []
    for number, item in enumerate(items, 1):
        if (
            isinstance(item, Mapping)
            and "stale" not in item
            and get_close_matches("stale", list(map(str, item)), cutoff=0.85)
        ):
            raise InvalidInputError(f"Question {number} has a key that is not read. Did you mean 'stale'?")
        try:
            needs = [item["needs"]] if isinstance(item["needs"], str) else item["needs"]
            question = _Question(item["question"], list(map(_phrases, needs)), _phrases(item.get("stale") or []))
            if not question.text.strip() or not question.needs or not all(question.needs):
                raise ValueError
        except (LookupError, TypeError, ValueError, AttributeError):
            raise InvalidInputError(
                f"Question {number} must have a text and at least one phrase that it needs, as in {_EXAMPLE}."
            ) from None
        questions.append(question)
    return questions


def _phrases(given: Any) -> list[str]:
    phrases = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(phrase, str) and phrase.strip() for phrase in phrases):
        raise ValueError
    return phrases
