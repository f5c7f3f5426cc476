"""The nouns: what a backend stores, and what a memory returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

from conversational import display

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage


# The role of a record that could not be read.
UNREADABLE = "unreadable"
# The role of a record that `remember_tools` has kept, and the `Hit.reason` of any action that is not a search's hit.
ACTION = "action"
# Some values of `Hit.reason`.
STATEMENT, LAST_SESSION, FROM_THAT_TIME = "statement", "end of the last session", "date"
LAST_SITTING = "end of the last sitting"
FACT, OLD_FACT, SUMMARY = "fact", "replaced fact", "summary"


def _now() -> datetime:
    return datetime.now(UTC)


class Record(NamedTuple):
    """One message as a backend keeps it. No string holds a NUL or a lone surrogate.

    `extra` and `branch` are opaque to a backend, which stores them and gives them back.
    """

    seq: int
    session_id: str
    id: str
    turn_id: str
    at: float
    role: str
    name: str | None
    text: str
    extra: str
    branch: str


@dataclass(frozen=True)
class Session:
    """A session's summary. `last_seq` is the highest `seq` among its records, or 0 if it has none.

    `edits` and `note_writes` count the calls of a backend's optional `replace_record` and `write_note` on it.
    """

    session_id: str
    user_id: str | None
    messages: int
    updated_at: datetime
    last_seq: int
    edits: int = field(default=0, repr=False)
    note_writes: int = field(default=0, repr=False)


@dataclass(frozen=True)
class Pin:
    """A fact that every turn gets, `until` it lapses. It belongs to a session or to a user, never both."""

    key: str
    text: str
    session_id: str | None = None
    user_id: str | None = None
    until: datetime | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Turn:
    """What one `add` stored. `messages` leaves out any whose id the session already had."""

    id: str = field(default_factory=lambda: uuid4().hex)
    session_id: str = ""
    user_id: str | None = None
    at: datetime = field(default_factory=_now)
    messages: list[BaseMessage] = field(default_factory=list)


@dataclass(frozen=True)
class Hit:
    """A message found by relevance.

    `excerpt` is the passage that matched, and defaults to the whole text. `partner` is the question that a short
    answer belongs to, the answer to a bare question, or the request that led to an action.
    """

    message: BaseMessage
    excerpt: str = ""
    similarity: float = 1.0
    cosine: float | None = None
    at: datetime = field(default_factory=_now)
    session_id: str = ""
    turn_id: str = ""
    reason: str = ""
    partner: Hit | None = None
    _seq: int = field(default=0, repr=False, compare=False)
    metadata: dict[str, Any] = field(default_factory=dict)
    # The sessions and `seq`s of the other messages that it was made from: a note's sources, or a result's call.
    _sources: Sequence[tuple[str, int]] = field(default=(), repr=False, compare=False)
    # What ordered it, for views to show.
    _score: float | None = field(default=None, repr=False, compare=False)
    # Where the excerpt starts in the message's text.
    _start: int = field(default=0, repr=False, compare=False)
    # Whether it is an action; and then the later ones on the same thing, which are shown with it.
    _is_action: bool = field(default=False, repr=False, compare=False)
    _later: Sequence[Hit] = field(default=(), repr=False, compare=False)
    # The id of the message that made the call, if it is quoted too.
    _call_ids: Sequence[str] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.excerpt:
            object.__setattr__(self, "excerpt", str(self.message.text))

    def __str__(self) -> str:
        return display.hits_view([self]).text()

    def _repr_html_(self) -> str:
        return display.hits_view([self]).html()


class Hits(list[Hit]):
    """A list of hits that shows as a table."""

    def __str__(self) -> str:
        return display.hits_view(self).text()

    def _repr_html_(self) -> str:
        return display.hits_view(self).html()


class Source(NamedTuple):
    """A message that a note was made from."""

    session_id: str
    message_id: str


@dataclass(frozen=True)
class Note:
    """A model's words, and so possibly wrong: a "fact", or the "summary" of a sitting. `at` is its last source's."""

    id: str
    kind: str
    text: str
    at: datetime
    sources: list[Source]
    replaced_by: str | None = None


class Notes(list[Note]):
    """A list of notes that shows as a table."""

    def __str__(self) -> str:
        return display.notes_view(self).text()

    def _repr_html_(self) -> str:
        return display.notes_view(self).html()


@dataclass(frozen=True)
class Dropped:
    """A message, or a pin by its key, that a turn does not get whole, and why."""

    id: str
    reason: str
    excerpt: str = ""


class Dates(NamedTuple):
    """Two sentences for the model: what day it is, and when the window was, if that was on another day."""

    today: str
    window: str = ""


@dataclass(frozen=True)
class Recall:
    """What memory gives one turn, and the tokens that it adds.

    `history`, `profile` and `actions` are oldest first, and `relevant` is best first. `actions` has those that are
    neither hits nor in the profile: the session's latest, and any that followed up on another. `shared` has the pins,
    and then the hits, of the memories that the option of that name lists.
    """

    history: list[BaseMessage] = field(default_factory=list)
    relevant: list[Hit] = field(default_factory=list)
    pinned: list[Pin] = field(default_factory=list)
    tokens: int = 0
    max_tokens: int | None = None
    dropped: list[Dropped] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    profile: list[Hit] = field(default_factory=list)
    _dates: Dates | None = field(default=None, repr=False, compare=False)
    actions: list[Hit] = field(default_factory=list)
    shared: list[Pin | Hit] = field(default_factory=list)
    _placement: str = field(default="exchange", repr=False, compare=False)

    def __post_init__(self) -> None:
        pinned: object = self.pinned
        if isinstance(pinned, Mapping):  # As `Memory.pins` returns them.
            object.__setattr__(self, "pinned", [Pin(key, text) for key, text in pinned.items()])

    @property
    def text(self) -> str:
        """The memory block, exactly as a model reads it, or "". With `placement="inline"` it quotes the window too."""
        from conversational.recall.prompt import memory_block

        return memory_block(self, with_window=self._placement == "inline")

    def to_openai(self) -> list[dict[str, Any]]:
        """The block and the window as OpenAI's messages, to put in front of the new one."""
        from conversational.recall.prompt import openai_messages

        return openai_messages(self)

    def __str__(self) -> str:
        return display.recall_view(self).text()

    def _repr_html_(self) -> str:
        return display.recall_view(self).html()
