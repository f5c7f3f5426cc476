"""What a memory knows of checkpointed threads: which ones each session has used, and which ids it has erased.

It holds no text. Its entries are grouped in scopes, each named by a kind and the digest of an id:

    thread:, session:, user:   a `Link`, under each of its three ids
    erased:                    a session's `Erasure`s, in the order of their keys
    deleted:                   that `chat.forget` has deleted the thread of this root, or is about to
    doomed:                    the links whose threads a `chat.forget` has yet to delete
    refused:                   the ids of the messages that refused calls have left in a thread
    searches                   which checkpointers have been searched for threads that have no link
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple
from uuid import uuid4

from conversational.backends.store import Store
from conversational.messages import annotations_of
from conversational.recall.window import FORK_MARK
from conversational.records import Record

_SEARCHES = "searches"
# A migration writes this key for a store that is empty, all of whose threads will therefore have links.
_NEEDLESS = "needless"


def digest(*ids: str | None) -> str:
    return hashlib.sha256(ascii(ids).encode()).hexdigest()[:16]


def id_in_thread(record: Record) -> str:
    return annotations_of(record).alias or record.id.partition(FORK_MARK)[0]


class Link(NamedTuple):
    """A thread that a session has used. Thread ids are used again, so its random `root` says which one it is."""

    key: str
    thread_id: str
    root: str
    session_id: str
    # The digest of its user's id, or "".
    user: str
    # How many of the session's erasures the thread has followed.
    seen: int = 0
    # If it is only that a search has quoted the session into the thread, the digests of those messages.
    quoted: Sequence[str] = ()


class Erasure(NamedTuple):
    """The digests of the ids of messages that a thread may show only as the memory now has them."""

    digests: Collection[str]
    # Whether the session itself went, and so all that its threads held then.
    is_whole: bool = False
    # Whether nobody asked for these to go, and they are withdrawn because they may repeat what did.
    is_echo: bool = False
    # Whether they have passed `max_age`. That spoils no turn that is running.
    is_expiry: bool = False


class History:
    """All of one session's erasures, in order, under their keys."""

    def __init__(self, erasures: Mapping[str, Erasure]) -> None:
        self.is_empty = not erasures
        self.digests = {item for erasure in erasures.values() for item in erasure.digests}
        asked = {key: erasure for key, erasure in erasures.items() if not erasure.is_echo}
        self._asked = list(asked.values())
        # What tells these erasures from an earlier or later state of them, and from any other session's.
        self.mark = digest(next(iter(asked)), str(len(asked))) if asked else None

    @property
    def count(self) -> int:
        return len(self._asked)

    def since(self, count: int, *, is_expiry: bool = False) -> Erasure | None:
        """What was asked for after the first `count`, or else what has expired, as one."""
        if not (later := [erasure for erasure in self._asked[count:] if erasure.is_expiry == is_expiry]):
            return None
        digests = {item for erasure in later for item in erasure.digests}
        return Erasure(digests, any(item.is_whole for item in later), is_expiry=is_expiry)


class Loss(Enum):
    """What has been erased of a turn while it ran: nothing, something that its model was shown, or the turn itself."""

    NOTHING, CONTEXT, TURN = range(3)


@dataclass(frozen=True)
class Sight:
    """What a running turn's model has been shown besides its recall, and each session's count of erasures then."""

    counts: Mapping[str, int]
    question: Collection[str]
    # None if some of those messages cannot be told by their ids, so that any erasure may be of them.
    context: Collection[str] | None
    # The sessions of the turn's thread. The others were only quoted.
    own_sessions: Collection[str]

    def loss(self, ledger: Ledger) -> Loss:
        loss = Loss.NOTHING
        for session_id, history in ledger.histories(self.counts).items():
            if not (new := history.since(self.counts[session_id])):
                continue
            if session_id in self.own_sessions and (new.is_whole or not set(new.digests).isdisjoint(self.question)):
                return Loss.TURN
            if self.context is None or not set(new.digests).isdisjoint(self.context):
                loss = Loss.CONTEXT
        return loss


class Ledger:
    """Reads and writes those entries. Call `record` in the erasure's own transaction."""

    def __init__(self, log: Store) -> None:
        self._log = log

    def histories(self, session_ids: Iterable[str]) -> dict[str, History]:
        names = {_scope("erased", session_id): session_id for session_id in session_ids}
        erasures: dict[str, dict[str, Erasure]] = {session_id: {} for session_id in names.values()}
        for scope, key, value in sorted(self._log.read_ledger(names)) if names else ():
            erasures[names[scope]][key] = Erasure(*json.loads(value))
        return {session_id: History(found) for session_id, found in erasures.items()}

    def record(self, session_id: str, erasure: Erasure) -> None:
        key = f"{time.time_ns():020}-{uuid4().hex[:8]}"
        value = json.dumps([sorted(erasure.digests), *erasure[1:]], separators=(",", ":"))
        self._log.write_ledger({(_scope("erased", session_id), key): value})

    def may_have_threads(self, session_id: str, records: Sequence[Record]) -> bool:
        """A user's own backend is given no entries until a thread is known to need them."""
        if self._log.is_built_in or any(record.branch for record in records):
            return True
        return bool(self.links(session_ids=[session_id]))

    def links(
        self, *, thread_id: str | None = None, session_ids: Iterable[str] = (), user_id: str | None = None
    ) -> list[Link]:
        """Those that have any of these ids."""
        scopes = [_scope("session", session_id) for session_id in session_ids]
        scopes += [_scope(kind, name) for kind, name in (("thread", thread_id), ("user", user_id)) if name]
        return self._links_in(scopes)

    def link(self, links: Iterable[Link]) -> None:
        if changes := {(scope, link.key): json.dumps(link) for link in links for scope in _scopes_of(link)}:
            self._log.write_ledger(changes)

    def unlink(self, links: Collection[Link]) -> None:
        places = [(scope, link.key) for link in links for scope in _scopes_of(link)]
        self._log.write_ledger(dict.fromkeys(places + [(_SEARCHES, digest(link.thread_id)) for link in links]))

    def mark_deleted(self, roots: Iterable[str]) -> None:
        self._log.write_ledger({(_scope("deleted", root), "-"): "-" for root in roots})

    def is_deleted(self, root: str) -> bool:
        return bool(self._log.read_ledger([_scope("deleted", root)]))

    def doomed(self, request: str) -> list[Link]:
        """The links that a call with these filters has marked, and not lived to deal with."""
        return self._links_in([_scope("doomed", request)])

    def set_doomed(self, request: str, links: Iterable[Link], *, are_pending: bool) -> None:
        scope = _scope("doomed", request)
        if changes := {(scope, link.key): json.dumps(link) if are_pending else None for link in links}:
            self._log.write_ledger(changes)

    def refuse(self, thread_id: str, message_ids: Iterable[str]) -> None:
        self._log.write_ledger({(_scope("refused", thread_id), digest(name)): "-" for name in message_ids})

    def refused(self, thread_id: str) -> set[str]:
        return {key for _, key, _ in self._log.read_ledger([_scope("refused", thread_id)])}

    def searches(self) -> tuple[bool, list[tuple[str, str]]]:
        """Whether every thread has had a link from its start; and some checkpoints of each searched checkpointer."""
        entries = {key: value for _, key, value in self._log.read_ledger([_SEARCHES])}
        return entries.pop(_NEEDLESS, None) is not None, [tuple(json.loads(value)) for value in entries.values()]

    def record_search(self, checkpoints: Iterable[tuple[str, str]]) -> None:
        """A checkpointer has no name, so it is known by a few of its thread ids, each with a checkpoint's id."""
        self._log.write_ledger({(_SEARCHES, digest(ids[0])): json.dumps(ids) for ids in checkpoints})

    def _links_in(self, scopes: Collection[str]) -> list[Link]:
        values = {value for _, _, value in self._log.read_ledger(scopes)} if scopes else set()
        return [Link(*json.loads(value)) for value in sorted(values)]


def new_link(thread_id: str, root: str, session_id: str, user_id: str | None, *, is_saved: bool = True) -> Link:
    """A thread that may not be `is_saved` at all has a new root on each turn, so each link replaces the last."""
    key = digest(thread_id, session_id, user_id, root if is_saved else None)
    return Link(key, thread_id, root, session_id, digest(user_id) if user_id else "")


def _scope(kind: str, name: str) -> str:
    return f"{kind}:{digest(name)}"


def _scopes_of(link: Link) -> list[str]:
    if link.quoted:
        return [_scope("session", link.session_id)]
    users = [f"user:{link.user}"] if link.user else []
    return [_scope("thread", link.thread_id), _scope("session", link.session_id), *users]
