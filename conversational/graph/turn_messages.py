"""Which of an agent's messages make up this turn."""

from __future__ import annotations

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile, zip_longest
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage

from conversational.messages import as_message, calls_of, text_of, whole_pairs, wording
from conversational.recall.replay import without_quotations

# Messages in order, each under its id or, lacking one, under a digest of its words.
Keyed = dict[str, BaseMessage]

_BY_TEXT = "text:"
_HANDOFF_MARKS = ("__handoff_destination", "__is_handoff_back")
# A call that nothing answers is the answer if its tool is named as a schema is, or as one for answering.
_ANSWERING_TOOL = re.compile(r"^[A-Z]|(?i:answer|respon[ds]|reply|final)")
_ANSWER_ARGUMENTS = ("answer", "final_answer", "response", "reply")


def keyed(items: Iterable[Any]) -> Keyed:
    return {key: message for key, message in with_keys(items) if message}


def with_keys(items: Iterable[Any]) -> Iterator[tuple[str, BaseMessage | None]]:
    """Each item's key, and the item as a message; or "" and None if it is not one."""
    seen: Counter[str] = Counter()
    for item in items:
        message = item if type(item) in (HumanMessage, AIMessage, ToolMessage) else as_message(item)
        if message is None or isinstance(message, RemoveMessage):
            yield "", None
        elif message.id:
            yield message.id, message
        else:
            seen[words := digest_of_words(message)] += 1
            yield f"{_BY_TEXT}{words}:{seen[words]}", message


def has_id(key: str) -> bool:
    return not key.startswith(_BY_TEXT)


def digest_of_words(message: BaseMessage) -> str:
    return hashlib.sha256(ascii(wording(message)).encode()).hexdigest()[:16]


def as_asked(keys: Sequence[str], wordings: Sequence[str], messages: Keyed) -> Keyed:
    """The question that was asked under these keys, and with these digests of its words, if they are known.

    A node may put a reminder under its id, and add it again after that.
    """
    order = list(messages)
    question: Keyed = {}
    for key, words in zip_longest(keys, wordings):
        if key in messages:
            run = takewhile(lambda later: _is_users(messages[later]), order[order.index(key) :])
            found = next((other for other in run if words and digest_of_words(messages[other]) == words), key)
            question[found] = messages[found]
    return question


def is_summary(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == "summarization"


def _is_users(message: BaseMessage) -> bool:
    return isinstance(message, HumanMessage) and not is_summary(message)


def _is_agents(message: BaseMessage) -> bool:
    """In a team of agents, a worker often answers as a user with a name."""
    return isinstance(message, AIMessage | ToolMessage) or (_is_users(message) and bool(message.name))


def _is_answer(message: BaseMessage) -> bool:
    return isinstance(message, AIMessage) and not message.tool_calls


def latest_request(messages: Keyed) -> Keyed:
    """The user's last run of messages, wherever it stands."""
    found: list[str] = []
    for key in reversed(messages):
        if _is_users(messages[key]):
            found.append(key)
        elif found and not isinstance(messages[key], SystemMessage):
            break
    return {key: messages[key] for key in reversed(found)}


def open_question(messages: Keyed) -> Keyed:
    """That run, unless the messages end in an answer. Tool calls and hand-offs after it leave it open."""
    return {} if not messages or _is_answer(next(reversed(messages.values()))) else latest_request(messages)


class TurnMessages:
    """Follows the agent's message list from step to step. The last version of each message is the one stored.

    `earlier` are the keys of messages from before this turn. `replaces` says that a write replaces the whole list,
    so that a missing message was not removed on purpose.
    """

    def __init__(
        self, question: Keyed, earlier: Collection[str], *, replaces: bool = False, resumed: bool = False
    ) -> None:
        self.question = dict(question)
        self._replies: Keyed = {}
        self._earlier = set(earlier).difference(question)
        self._replaces = replaces
        self._present: Collection[str] = () if resumed else set(question)
        self._lock = threading.Lock()

    def observe(self, items: Iterable[Any]) -> None:
        """Take the agent's messages as they are now. One that is gone is not stored, unless the list was compacted."""
        now = keyed(items)
        with self._lock:
            compacted = any(is_summary(now[key]) for key in now.keys() - self._present - self._earlier)
            # Dropping older messages while keeping a later reply is trimming too, and no verdict on them.
            compacted = compacted or (not self._replies.keys().isdisjoint(now) and self._is_trimmed(now))
            self._follow_question(now, compacted)
            for key in list(self._replies):
                if key not in now and key in self._present and not compacted:
                    del self._replies[key]
            after_question = not any(key in now for key in self.question)
            # In a list that starts afresh, a reply may read like an earlier message and still be new.
            afresh = after_question and self._replaces
            for key, message in now.items():
                if key in self.question:
                    after_question = True
                elif not after_question:
                    self._earlier.add(key)
                elif _is_agents(message) and (key not in self._earlier or (afresh and not has_id(key))):
                    self._replies[key] = message
            self._present = now.keys()

    @property
    def reply_keys(self) -> list[str]:
        with self._lock:
            return list(self._replies)

    @property
    def replies(self) -> list[BaseMessage]:
        with self._lock:
            return list(self._replies.values())

    def has_reply(self, is_wanted: Callable[[BaseMessage], bool]) -> bool:
        with self._lock:
            return any(map(is_wanted, self._replies.values()))

    def _is_trimmed(self, now: Keyed) -> bool:
        return not any(key in now for key in self.question) and self._earlier.isdisjoint(now)

    def _follow_question(self, now: Keyed, compacted: bool) -> None:
        followed: Keyed = {}
        for key, asked in self.question.items():
            if key in now and (moved := self._moved(key, asked, now)):
                followed[moved] = now[moved]
            elif key in now:
                followed[key] = now[key].model_copy(update={"id": asked.id}) if now[key].id != asked.id else now[key]
            elif key not in self._present or compacted:
                followed[key] = asked
            elif rebuilt := self._rebuilt(asked, now, followed):
                followed[rebuilt] = now[rebuilt].model_copy(update={"id": asked.id})
            elif self._replaces:
                followed[key] = asked
        self.question = followed

    def _moved(self, key: str, asked: BaseMessage, now: Keyed) -> str | None:
        """The key of a new message that has the question's words, now that its own id stands for others."""
        if text_of(asked) in text_of(now[key]):
            return None
        fresh = (other for other in now if other not in self._present and other not in self._earlier)
        return next((other for other in fresh if _is_users(now[other]) and text_of(asked) in text_of(now[other])), None)

    def _rebuilt(self, asked: BaseMessage, now: Keyed, taken: Keyed) -> str | None:
        """The key of the message that has taken a question's place, in the same words or rewritten."""
        fresh = [
            key
            for key in now
            if _is_users(now[key]) and not any(key in old for old in (self._present, self._earlier, taken))
        ]
        same = [key for key in fresh if wording(now[key]) == wording(asked)]
        return next(reversed(same or fresh), None)

    def reply(self, with_tools: bool) -> list[BaseMessage]:
        """What the assistant said beside its tool calls, or with `with_tools` those whole; then its final answer."""
        speakers = {message.name for message in self.question.values()}
        replies = [m for m in self._replies.values() if not (_is_users(m) and m.name in speakers)]
        if not replies:
            return []
        answer = _final_answer(replies)
        if calls_of(replies[-1]):
            replies.pop()
        steps = [m for m in replies if (calls_of(m) or isinstance(m, ToolMessage)) and not is_handoff(m)]
        if with_tools:
            steps = [message for message in whole_pairs(steps) if not _is_answer(message)]
            steps = list(map(without_quotations, steps))
        else:
            steps = [_as_speech(message) for message in steps if calls_of(message) and text_of(message).strip()]
        return [*steps, answer] if answer else steps


def _final_answer(replies: Sequence[BaseMessage]) -> BaseMessage | None:
    last = replies[-1]
    if isinstance(last, ToolMessage) and not is_handoff(last):
        return AIMessage(text_of(last))  # A tool that returns directly, or structured output.
    if isinstance(last, AIMessage) and last.tool_calls:
        answers = [_answer_in(call["name"], call["args"]) for call in last.tool_calls]
        text = "\n\n".join(filter(None, [text_of(last).strip(), *answers]))
        return AIMessage(text, id=last.id, name=last.name) if text else None
    spoken = [message for message in replies if (_is_answer(message) or _is_users(message)) and message.content]
    if not spoken:
        return None
    return spoken[-1] if isinstance(spoken[-1], AIMessage) else _as_speech(spoken[-1])


def _answer_in(tool: str, arguments: Mapping[str, Any]) -> str:
    """Nothing, for a call that the client is to run."""
    for name in _ANSWER_ARGUMENTS:
        if isinstance(text := arguments.get(name), str):
            return text
    return json.dumps(arguments, ensure_ascii=False, default=str) if arguments and is_answering_tool(tool) else ""


def is_answering_tool(name: str) -> bool:
    return _ANSWERING_TOOL.search(name) is not None


def _as_speech(message: BaseMessage) -> AIMessage:
    return AIMessage(text_of(message), id=message.id, name=message.name)


def is_handoff(message: BaseMessage) -> bool:
    return any(mark in message.response_metadata for mark in _HANDOFF_MARKS)


def earlier_than(question: Collection[str], messages: Mapping[str, BaseMessage]) -> list[str]:
    """The keys before the question, for a turn that is resumed; none, if it has been summarised away."""
    keys = list(messages)
    return next((keys[:position] for position, key in enumerate(keys) if key in question), [])


def already_said(messages: Keyed) -> list[str]:
    """The keys of a new turn's input that are not its own: all but the tool calls and results at its end."""
    keys = list(messages)
    while keys and (calls_of(messages[keys[-1]]) or isinstance(messages[keys[-1]], ToolMessage)):
        keys.pop()
    return keys
