"""`chat.forget`: erase from the memory, and delete the threads that hold what was erased."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from conversational.backends.in_process import InProcessBackend
from conversational.graph.ids import Ids
from conversational.graph.start import Marker
from conversational.graph.turn_messages import keyed
from conversational.graph.wrap.adapters import Adapter
from conversational.graph.wrap.checkpoint import MARKER_KEY, OPTIONS_KEY
from conversational.graph.wrap.saver import Saver
from conversational.inputs import UNSET, filter_id
from conversational.memory.erasure import Filter
from conversational.memory.ledger import Erasure, Ledger, Link, digest, new_link
from conversational.memory.memory import Memory
from conversational.memory.receipts import ERASE, ErasureReceipt

# A searched checkpointer is known again by so many of its checkpoints, any one of which will do.
_WITNESSES = 5


class Found(NamedTuple):
    """A thread as the checkpointer has it. `root` is empty, and `ids` may be None, if no turn has marked it."""

    checkpoint_id: str
    ids: Ids | None
    root: str = ""


class ThreadEraser:
    """One call of `chat.forget`.

    The memory goes first, and says what it erased. Each thread that holds any of that is then marked in the ledger
    before it is deleted. So a turn that is running on it stops saving, and a second call finishes after a failure.
    """

    def __init__(self, memory: Memory, saver: Saver, adapter: Adapter, filters: Mapping[str, Any]) -> None:
        self._memory, self._saver, self._adapter = memory, saver, adapter
        self._filters = {name: value for name, value in filters.items() if value is not UNSET}
        # A hosted memory keeps no links, so each call searches the checkpointer.
        self._ledger = memory._ledger or Ledger(InProcessBackend())
        self._session_id = filter_id(filters.get("session_id", UNSET), "session_id")
        self._user_id = filter_id(filters.get("user_id", UNSET), "user_id")
        self._is_whole = self._filters.keys() <= {"session_id", "user_id", "all_sessions"}
        self._request = digest(self._session_id, self._user_id)
        self._erased: dict[str, ErasureReceipt] = {}

    def forget(self) -> int:
        if "note_id" in self._filters:  # A note is in no thread.
            return self._memory.forget(**self._filters)
        Filter.parse(**self._filters)
        with ERASE.asking(None) as receipts:
            try:
                count = self._memory.forget(**self._filters)
            finally:  # It may have erased something before it failed.
                self._erased = {receipt.session_id: receipt for receipt in receipts}
                self._erased = self._erased or self._erased_earlier()
                if self._erased or self._is_whole:
                    self._doom([link for link in self._links() if self._is_covered(link)])
        if self._saver.is_present:
            self._delete_threads()
        return count

    def _erased_earlier(self) -> dict[str, ErasureReceipt]:
        """The memory may have let this very message go already, while its threads' checkpoints still hold it."""
        if "message_id" not in self._filters:
            return {}
        wanted = digest(filter_id(self._filters["message_id"], "message_id"))
        links = self._ledger.links(session_ids=filter(None, [self._session_id]), user_id=self._user_id)
        links = [link for link in links if self._session_id in (None, link.session_id)]
        links = [link for link in links if not self._user_id or link.user == digest(self._user_id)]
        return {
            name: ErasureReceipt(name, False, [wanted], [link.root for link in links if link.session_id == name])
            for name, history in self._ledger.histories({link.session_id for link in links}).items()
            if wanted in history.digests
        }

    def _delete_threads(self) -> None:
        if self._may_lack_links():
            self._search()
        links = self._links()
        self._doom([link for link in links if self._is_covered(link) or self._holds_erased(link)])
        doomed = self._ledger.doomed(self._request)
        visited: set[str] = set()
        for link in doomed:
            found, linked = self._find(link.thread_id), self._ledger.links(thread_id=link.thread_id)
            if found and self._is_same_thread(link, found):
                self._saver.delete_thread(link.thread_id)
                self._ledger.unlink([link, *(other for other in linked if other.root == link.root)])
            elif not found and link.thread_id not in visited and all(other.root == link.root for other in linked):
                # With no checkpoint, it may still have an inner graph's, or what a failed deletion left. A conversation
                # that has taken its id is linked before it writes anything.
                with suppress(NotImplementedError):
                    self._saver.delete_thread(link.thread_id)
            visited.add(link.thread_id)
        self._ledger.set_doomed(self._request, doomed, are_pending=False)
        for name in self._sessions():
            self._delete_bare_thread(name)

    def _sessions(self) -> list[str]:
        named = [self._session_id] if self._session_id and not self._user_id else []
        return list(dict.fromkeys([*self._erased, *named]))

    def _links(self) -> list[Link]:
        if not self._is_whole:
            return self._ledger.links(session_ids=self._erased)
        return self._ledger.links(session_ids=self._sessions(), user_id=self._user_id)

    def _is_covered(self, link: Link) -> bool:
        """Whether the ledger alone shows that the thread holds something that is to go."""
        erased = self._erased.get(link.session_id)
        if link.quoted:
            return erased is not None and not set(link.quoted).isdisjoint(erased.digests)
        if not self._is_whole:
            return erased is not None and link.root in erased.roots
        if self._user_id and link.user == digest(self._user_id):
            return self._session_id in (None, link.session_id)
        return link.session_id in self._sessions() and not (self._user_id and link.user)

    def _holds_erased(self, link: Link) -> bool:
        """Whether the thread has messages that `add` stored, and that therefore name no thread."""
        erased = self._erased.get(link.session_id)
        return erased is not None and not link.quoted and self._has_any(link.thread_id, erased)

    def _has_any(self, thread_id: str, erased: ErasureReceipt) -> bool:
        state = self._saver.get_state({"configurable": {"thread_id": thread_id}})
        return any(digest(key) in erased.digests for key in keyed(self._adapter.held(state.values)))

    def _doom(self, links: Sequence[Link]) -> None:
        """With no checkpointer at hand, their threads are only never shown again."""
        pending = self._ledger.doomed(self._request)
        links = [link for link in links if link not in pending]
        if links and self._saver.is_present:
            self._ledger.mark_deleted(link.root for link in links)
        for link in links:
            own = [other for other in self._ledger.links(thread_id=link.thread_id) if other.root == link.root]
            for name in {other.session_id for other in own}:
                self._ledger.record(name, Erasure([], is_whole=self._is_whole and name == link.session_id))
        if self._saver.is_present:
            self._ledger.set_doomed(self._request, links, are_pending=True)

    def _is_same_thread(self, link: Link, found: Found) -> bool:
        """The link may be to another checkpointer's thread, or to one whose id has been used again since."""
        if found.root == link.root:
            return True
        if found.ids is None:
            return self._holds_erased(link)
        user = digest(found.ids.user_id) if found.ids.user_id else ""
        return (found.ids.session_id, user) == (link.session_id, link.user)

    def _delete_bare_thread(self, session_id: str) -> None:
        """A thread that no wrapped turn has marked is taken for the session of the same id."""
        found, erased = self._find(session_id), self._erased.get(session_id)
        if found and found.ids is None and (self._is_whole or (erased and self._has_any(session_id, erased))):
            self._saver.delete_thread(session_id)

    def _find(self, thread_id: str) -> Found | None:
        """By its latest marker."""
        found = None
        for checkpoint in self._saver.checkpoints(thread_id):
            metadata: Mapping[str, Any] = checkpoint.metadata
            found = found or Found(checkpoint.config["configurable"]["checkpoint_id"], None)
            if MARKER_KEY in metadata:
                marker = Marker.loads(metadata[MARKER_KEY])
                return found._replace(ids=marker.ids, root=marker.branch.root)
            if OPTIONS_KEY in metadata and not found.ids:  # Format 2 left a call with memory off unmarked.
                user_id = str(metadata["user_id"]) if metadata.get("user_id") else None
                found = found._replace(ids=Ids(str(metadata.get("session_id") or thread_id), user_id))
        return found

    def _may_lack_links(self) -> bool:
        """Threads of an earlier release have none, nor have those that ran with another memory."""
        is_complete, witnesses = self._ledger.searches()
        linked = {link.session_id for link in self._links()}
        if is_complete and linked.issuperset(self._sessions()) and (linked or not self._is_whole):
            return False
        return not any(self._saver.has_checkpoint(*witness) for witness in witnesses)

    def _search(self) -> None:
        """Link every thread of the checkpointer, for all users, so that this is done once."""
        witnesses: deque[tuple[str, str]] = deque(maxlen=_WITNESSES)
        for thread_id in self._saver.thread_ids():
            if not (found := self._find(thread_id)):
                continue
            witnesses.append((thread_id, found.checkpoint_id))
            if found.ids and all(link.root != found.root for link in self._ledger.links(thread_id=thread_id)):
                self._ledger.link([new_link(thread_id, found.root, found.ids.session_id, found.ids.user_id)])
        self._ledger.record_search(witnesses)
