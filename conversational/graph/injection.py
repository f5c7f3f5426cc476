"""Where a recall goes among the agent's messages, in the model's view alone."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, convert_to_openai_messages

from conversational.graph.revisions import Revisions
from conversational.graph.turn_messages import Keyed, has_id, with_keys
from conversational.messages import as_message, role_of, text_of, wording
from conversational.options import Placement
from conversational.recall import prompt, replay
from conversational.records import Recall

# How the id of every injected message begins.
RECALLED = "recalled-memory-"
# The preface, in a text that was made from the question. A node may have changed its case and spacing, or cut it.
_OPENING = r"\s+".join(map(re.escape, prompt.OPENING.split()))
PREFACE = re.compile(rf"({_OPENING}.*?(?:{prompt.CLOSE}|\Z))(?:\n\n| )?", re.DOTALL | re.IGNORECASE)


class Shown(NamedTuple):
    """One item of the model's view. It stands for the agent's `own` item, or else for the `recalled` message."""

    item: Any
    own: Any = None
    recalled: BaseMessage | None = None


@dataclass(frozen=True)
class Injection:
    """What one turn changes in the view. Earlier turns' signed thinking is left out, even if nothing is added."""

    # What goes at the start, after any system messages; what goes just before the question; what goes in its text.
    front: list[BaseMessage] = field(default_factory=list)
    late: list[BaseMessage] = field(default_factory=list)
    preface: str = ""
    # The agent's own messages that `trim_thread` keeps out of the view.
    trimmed: list[BaseMessage] = field(default_factory=list)
    # The ids of the running turn's messages whose thinking must go too.
    unsigned: Collection[str] = ()
    # What takes the place of the agent's own messages that the memory has erased or edited.
    revisions: Revisions = field(default_factory=dict)

    @classmethod
    def plan(cls, recall: Recall, placement: Placement, earlier: Keyed, older: Collection[str | None]) -> Injection:
        """`earlier` are the agent's own messages before the question. Recalled ones in `older` precede them."""
        if placement == "none":
            return cls()
        if placement == "inline":
            return cls(preface=prompt.memory_block(recall, with_window=True))
        spoken = [message for message in earlier.values() if not isinstance(message, SystemMessage)]
        user_first = not spoken or isinstance(spoken[0], HumanMessage)
        front = replay.replayed([message for message in recall.history if message.id in older], user_first)
        late = replay.replayed([message for message in recall.history if message.id not in older])
        block = prompt.memory_block(recall)
        if block and placement == "system" and not any(map(replay.chains_responses, spoken)):
            front.insert(0, SystemMessage(block))
        elif block and placement != "user":
            exchange = [HumanMessage(block), AIMessage(prompt.ACKNOWLEDGEMENT)]
            if spoken:  # What changes from turn to turn goes last, so that providers can cache the rest.
                late += exchange
            else:
                front[:0] = exchange
        run = uuid4().hex[:8]
        for number, message in enumerate(front + late):
            message.id = f"{RECALLED}{run}-{number}"
        return cls(front, late, block if placement == "user" else "")

    @property
    def adds_text(self) -> bool:
        return bool(self.front or self.late or self.preface)

    @property
    def digest(self) -> str:
        shown = [[message.content for message in part] for part in (self.front, self.late)]
        revised = [(key, message and message.content) for key, message in self.revisions.items()]
        return hashlib.sha256(ascii((shown, self.preface, len(self.trimmed), *revised)).encode()).hexdigest()[:12]

    def redacted(self, redact: Callable[[str], str]) -> Injection:
        """With the block, and the user's recalled messages, passed through `redact`."""

        def of(messages: list[BaseMessage]) -> list[BaseMessage]:
            return [m if m.type in ("ai", "tool") else replay.with_texts(m, redact) for m in messages]

        return replace(self, front=of(self.front), late=of(self.late), preface=redact(self.preface))

    def is_all_in(self, messages: Keyed) -> bool:
        """Whether what these messages have of a recall is just what this adds."""
        recalled = [wording(message) for key, message in messages.items() if key.startswith(RECALLED)]
        own = [message for key, message in messages.items() if not key.startswith(RECALLED)]
        blocks = {found[1] for item in own if item.type == "human" and (found := PREFACE.search(text_of(item)))}
        return recalled == list(map(wording, self.front + self.late)) and blocks == {self.preface} - {""}

    def revise(self, items: Sequence[Any]) -> list[Any]:
        """The agent's own items with the revisions made. This comes before `apply`."""
        if not self.revisions:
            return list(items)
        pairs = list(with_keys(map(peek, items)))
        # With no id, the question may read like an earlier message that a node has dropped since.
        question = next((key for key, message in reversed(pairs) if isinstance(message, HumanMessage)), None)
        return with_revisions(
            items, {key: new for key, new in self.revisions.items() if key != question or has_id(key)}, peek
        )

    def apply(self, items: Sequence[Any], question: int | None) -> list[Shown]:
        """The view of `items`, whose question is at that position. They may be messages, dicts or pairs."""
        start = next((n for n, item in enumerate(items) if not isinstance(peek(item), SystemMessage)), len(items))
        if question is None:  # It was summarised away, or there is none.
            question = start
        view = [Shown(self._without_thinking(item, n < question), item) for n, item in enumerate(items)]
        late = self.late
        if self.preface and question < len(items) and isinstance(asked := peek(items[question]), HumanMessage):
            view[question] = Shown(with_content_of(items[question], _prefaced(asked, self.preface)), items[question])
        elif self.preface:
            late = [*late, HumanMessage(self.preface, id=f"{RECALLED}preface")]
        like = items[min(question, len(items) - 1)] if items else None
        earlier = self._untrimmed(view[start:question])
        return [*view[:start], *_in_form_of(like, self.front), *earlier, *_in_form_of(like, late), *view[question:]]

    def _without_thinking(self, item: Any, is_earlier: bool) -> Any:
        if (is_earlier or self.unsigned) and isinstance(message := peek(item), AIMessage):
            plain = replay.without_signed_thinking(message) if is_earlier or message.id in self.unsigned else message
            return item if plain is message else with_content_of(item, plain)
        return item

    def _untrimmed(self, earlier: list[Shown]) -> list[Shown]:
        """Those that are trimmed come first, so one with no id is the next of them in the same words."""
        ids = {message.id for message in self.trimmed if message.id}
        without_id = [wording(message) for message in reversed(self.trimmed) if not message.id]
        kept = []
        for shown in earlier:
            message = peek(shown.own) if self.trimmed else None
            if message and without_id and wording(message) == without_id[-1]:
                without_id.pop()
            elif not message or message.id not in ids:
                kept.append(shown)
        return kept


def with_revisions(items: Sequence[Any], revisions: Revisions, read: Callable[[Any], BaseMessage | None]) -> list[Any]:
    revised = []
    for item, (key, _) in zip(items, with_keys(map(read, items)), strict=True):
        if key not in revisions:
            revised.append(item)
        elif message := revisions[key]:
            revised.append(_in_form_of(item, [message])[0].item)
    return revised


def position_of(asked: Sequence[BaseMessage], items: Sequence[Any]) -> int | None:
    """Where the question is in `items`, given its versions: by its id, or else the last in the same words."""
    ids, texts, by_text = {message.id for message in asked if message.id}, set(map(text_of, asked)), None
    for position in reversed(range(len(items)) if asked else ()):
        if isinstance(message := peek(items[position]), HumanMessage):
            if message.id in ids:
                return position
            if by_text is None and text_of(message) in texts:
                by_text = position
                if not message.id:
                    break
    return by_text


def peek(item: Any) -> BaseMessage | None:
    """The item as a message, if it plainly is one."""
    if isinstance(item, BaseMessage):
        return item
    is_pair = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
    return as_message(item) if is_pair or (isinstance(item, dict) and "content" in item) else None


def with_content_of(item: Any, message: BaseMessage) -> Any:
    """A dict keeps its id and its other keys."""
    if isinstance(item, dict):
        return {**item, "content": message.content}
    return (item[0], message.content) if isinstance(item, tuple) else message


def without_preface(message: BaseMessage) -> BaseMessage:
    """For those who never saw the question as it was asked: takes a whole block off the very start."""
    text = text_of(message)
    if not isinstance(message, HumanMessage) or not text.startswith(prompt.OPENING) or prompt.CLOSE not in text:
        return message
    if isinstance(message.content, str):
        return message.model_copy(update={"content": text.partition(prompt.CLOSE)[2].removeprefix("\n\n")})
    return message.model_copy(update={"content": message.content[1:]})


def without_recalled(messages: Keyed, preface: str) -> Revisions:
    """For a thread that has saved a model's view: take out what was recalled. `preface` replaces any in a text."""

    def renewed(text: str) -> str:
        return PREFACE.sub(lambda _: f"{preface}\n\n" if preface else "", text)

    revisions: Revisions = {}
    for key, message in messages.items():
        if key.startswith(RECALLED):
            revisions[key] = None
        elif message.type in ("human", "system") and PREFACE.search(text_of(message)):
            rest = without_block(message, renewed)
            revisions[key] = rest if rest.content else None
    return revisions


def without_block(message: BaseMessage, lift: Callable[[str], str]) -> BaseMessage:
    """`lift` takes the memory's block out of a text. A part of the content that held only that goes."""
    lifted = replay.with_texts(message, lift)
    if isinstance(lifted.content, list):
        lifted.content = [block for block in lifted.content if block != {"type": "text", "text": ""}]
    return lifted


def _prefaced(message: BaseMessage, block: str) -> BaseMessage:
    if isinstance(message.content, str):
        return message.model_copy(update={"content": f"{block}\n\n{message.content}"})
    return message.model_copy(update={"content": [{"type": "text", "text": block}, *message.content]})


def _in_form_of(example: Any, messages: Sequence[BaseMessage]) -> list[Shown]:
    """A graph that keeps its messages as dicts or pairs gets the recalled ones so too."""
    shown = []
    for message in messages:
        item: Any = message
        if isinstance(example, dict):
            item = convert_to_openai_messages(message)
        elif isinstance(example, tuple) and message.type != "tool" and not getattr(message, "tool_calls", None):
            item = (role_of(message), message.content)
        shown.append(Shown(item, recalled=message))
    return shown
