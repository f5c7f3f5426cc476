"""What a caller asks of a memory besides its arguments, and what the memory tells it besides its result.

Users override `recall`, `add` and `forget` with fixed signatures, rename their ids, and build their results anew. So
a request goes around the override, to whichever built-in method it calls, and each such call gives back a receipt.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import uuid4

from langchain_core.messages import BaseMessage

from conversational.backends.store import Store
from conversational.memory.ledger import Sight
from conversational.memory.policy import Policy
from conversational.recall.branches import Branch
from conversational.records import Session

Request = TypeVar("Request")
Receipt = TypeVar("Receipt")


class Moment(NamedTuple):
    """When a turn recalled. Its resume recalls as of then, so that the model's prompt goes on unchanged."""

    at: float
    last_seq: int
    # Digests of the keys of the pins that there were.
    pins: list[str]


class Shown(NamedTuple):
    """A message that a model is shown: the hash of its role and text, and its time."""

    wording: int
    at: float


@dataclass(frozen=True)
class RecallRequest:
    """What a turn tells `recall`. The defaults are those of a call from outside any turn."""

    # How many of the supplied messages, at their end, are the question.
    new_messages: int | None = None
    # Whether the caller sent work on the question along with it, such as the results of tools that it ran.
    continues: bool = False
    # Whether `trim_thread` has cut anything.
    has_trimmed: bool = False
    branch: Branch | None = None
    # Given only if the turn is resumed.
    moment: Moment | None = None
    # Whether a session that is nobody's yet becomes the user's.
    claims: bool = True


@dataclass(frozen=True)
class RecallReceipt:
    """What `recall` found, as far as storing the turn depends on it."""

    log: Store
    session_id: str
    user_id: str | None
    moment: Moment
    # The request's, with whether it goes back on a stored turn.
    branch: Branch | None
    # The ids of recalled messages that are older than those that the caller supplied.
    older: Collection[str | None]
    # The ids to store the question under, if not its own, and the turn that an earlier attempt began.
    question_ids: Sequence[str]
    turn_id: str | None
    # By session and `seq`, each message that the model is shown; and the session, if it was in the log.
    shown: Mapping[tuple[str, int], Shown]
    session: Session | None
    # If the model is shown pins, how many erasures the session had had before they were read.
    erasures: int | None
    policy: Policy
    # For the turn to call once its model has answered, and so has accepted the attachments that were replayed.
    accept_attachments: Callable[[], None]


@dataclass(frozen=True)
class StoreRequest:
    """What a turn tells `add`. The defaults are those of a call from outside any turn."""

    turn_id: str = field(default_factory=lambda: uuid4().hex)
    branch: Branch | None = None
    metadata: Mapping[str, Any] | None = None
    # For each message, its id in the checkpointed thread, or "".
    thread_ids: Sequence[str] = ()
    # What the turn's model was shown, by the memory and by its thread.
    recalled: Sequence[RecallReceipt] = ()
    sight: Sight | None = None
    # The ids of kept actions that these messages stand for, and that therefore go.
    supersedes: Collection[str] = ()
    # Whether what it says must never be shared.
    is_private: bool = False
    # That of the turn's `timezone` from UTC, in seconds.
    offset: int = 0
    # The agent's latest messages, as the model had them. `redact` looks there for what these may repeat.
    seen: Sequence[BaseMessage] = ()


@dataclass(frozen=True)
class StoreReceipt:
    """Where `add` put a turn, and whether it left out the reply because of an erasure."""

    session_id: str
    user_id: str | None
    has_left_out_reply: bool


@dataclass(frozen=True)
class ErasureReceipt:
    """What `forget` took from one session: the messages' digests, and the roots of the threads that they came from."""

    session_id: str
    is_whole: bool
    digests: Collection[str]
    roots: Collection[str]


class Channel(Generic[Request, Receipt]):
    """Carries one method's requests and receipts past any override of it."""

    def __init__(self, name: str) -> None:
        self._call: ContextVar[tuple[Request, list[Receipt]] | None] = ContextVar(name, default=None)

    @contextmanager
    def asking(self, request: Request) -> Iterator[list[Receipt]]:
        """For the caller. The list gets a receipt for each call of the built-in method within the block."""
        receipts: list[Receipt] = []
        token = self._call.set((request, receipts))
        try:
            yield receipts
        finally:
            self._call.reset(token)

    def request(self) -> Request | None:
        call = self._call.get()
        return call[0] if call else None

    def give(self, receipt: Receipt) -> None:
        if call := self._call.get():
            call[1].append(receipt)


RECALL = Channel[RecallRequest, RecallReceipt]("conversational_recall")
STORE = Channel[StoreRequest, StoreReceipt]("conversational_store")
ERASE = Channel[None, ErasureReceipt]("conversational_erase")
