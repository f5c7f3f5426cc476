"""Keep one turn's thread in step with the memory's ledger."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from conversational.errors import describe, with_frames
from conversational.graph import revisions as revising
from conversational.graph.ids import Ids
from conversational.graph.revisions import Held, Revisions
from conversational.graph.start import Start, Thread
from conversational.graph.turn_messages import Keyed, has_id, is_summary
from conversational.memory.ledger import Erasure, History, Ledger, Link, Loss, Sight, digest, new_link
from conversational.memory.memory import Memory
from conversational.memory.receipts import StoreRequest
from conversational.memory.storing import loss_of
from conversational.messages import wording
from conversational.records import ACTION

logger = logging.getLogger("conversational")


def anchored_links(ledger: Ledger, thread: Thread) -> list[Link]:
    """A thread that keeps no marker has no root. Its links have the digest of one of its messages' ids instead."""
    anchors = {digest(key) for key in thread.messages if has_id(key)}
    return [link for link in ledger.links(thread_id=thread.id) if link.root in anchors]


class ThreadGuard:
    """A turn calls `open` before it recalls, and `refresh` after. Each leaves `revisions` true for that moment.

    It does nothing without a thread, or for a memory that has no log. A failure is reported in `errors`.
    `root` is None for a thread that keeps no marker.
    """

    def __init__(self, memory: Memory, ids: Ids, thread: Thread, root: str | None) -> None:
        self._memory, self._ids, self._thread, self._root = memory, ids, thread, root
        self._ledger = memory._ledger
        self._links: dict[str, Link] = {}
        # Of the thread's sessions, and of those that its searches quote.
        self._histories: dict[str, History] = {}
        self._own_sessions: list[str] = []
        self._earlier: Keyed = {}
        self._question: Keyed = {}
        self._work: Keyed = {}
        self._resumes = False
        self._quoted: set[str] = set()
        # The digests of all that has been erased from the thread's sessions, or withdrawn.
        self._erased: set[str] = set()
        self.revisions: Revisions = {}
        self.errors: list[str] = []
        # How many of its session's erasures the thread had followed when the turn began.
        self.seen = thread.marker.seen if thread.marker else 0
        # Whether the turn's session or its question has been erased since it began.
        self.is_forgotten = False

    @property
    def has_erasures(self) -> bool:
        return any(not self._histories[name].is_empty for name in self._own_sessions)

    @property
    def marks(self) -> set[str]:
        """One for each of the thread's sessions that has had an erasure. The next one changes it."""
        return {mark for name in self._own_sessions if (mark := self._histories[name].mark)}

    @property
    def is_current(self) -> bool:
        """Whether the turn began after all of those, so that it has nothing from before them."""
        history = self._histories.get(self._ids.session_id)
        return history is not None and history.count == self.seen and not self.errors

    @property
    def is_deleted(self) -> bool:
        """Whether `chat.forget` has deleted this thread, so that all that it holds was written again by a late turn."""
        return self.has_erasures and bool(self.look_for_deletion())

    def open(self, start: Start, earlier: Keyed, question: Keyed, *, began_earlier: bool) -> None:
        """Link the thread, and follow what has been erased since it was last used."""
        if not self._ledger or not (self._thread.id or self._thread.is_inherited):
            return
        self._earlier, self._question, self._resumes = earlier, question, start.resumes
        self._work = {key: item for key, item in start.messages.items() if key not in earlier and key not in question}
        with self._reporting():
            self._links = {link.session_id: link for link in self._read_links(self._ledger)}
            own = list(dict.fromkeys([self._ids.session_id, *self._links]))
            quoted = [pair for message in start.messages.values() for pair in revising.quoted_in(message) or ()]
            sessions = list(dict.fromkeys([*own, *(session_id for session_id, _ in quoted)]))
            with self._reporting():
                self._memory._expire(sessions)
            self._histories = self._ledger.histories(sessions)
            self._own_sessions, self._quoted = own, {item for _, item in quoted}
            self._follow({name: self._followed(name) for name in own}, began_earlier)
            if not began_earlier:
                self.seen = self._histories[self._ids.session_id].count
            self._update_links(began_earlier)

    def refresh(self) -> None:
        """Follow what has been erased since the last look."""
        if self._ledger and self._own_sessions:
            with self._reporting():
                before = {name: history.count for name, history in self._histories.items()}
                self._histories = self._ledger.histories(before)
                if any(history.count != before[name] for name, history in self._histories.items()):
                    self._follow(before, began_earlier=True)

    def look_for_deletion(self) -> bool | None:
        """Whether `chat.forget` has marked the thread by now. None if the ledger cannot be read."""
        if not self._ledger or not self._root or not self._own_sessions:
            return False
        with self._reporting():
            return self._ledger.is_deleted(self._root)
        return None

    def sight(self) -> Sight | None:
        if not self._histories:
            return None
        shown = revising.revised(self._earlier, self.revisions)
        is_opaque = any(key in self._by_words() or is_summary(message) for key, message in shown.items())
        counts = {name: history.count for name, history in self._histories.items()}
        context = None if is_opaque else {*map(digest, shown), *self._quoted}
        return Sight(counts, set(map(digest, self._question)), context, self._own_sessions)

    def note_quoted(self, quoted: Collection[tuple[str, str]]) -> None:
        """A search has shown the model these messages, each as its session's id and its digest."""
        if not self._ledger:
            return
        sessions = {session_id for session_id, _ in quoted}
        self._quoted.update(item for _, item in quoted)
        with self._reporting():
            self._histories = self._ledger.histories(sessions - self._histories.keys()) | self._histories
            links = []
            for name in sessions if self._thread.id and self._root else ():
                items = sorted(item for session_id, item in quoted if session_id == name)
                link = self._new_link(name, self._ids.user_id)
                links.append(link._replace(key=digest(link.key, *items), quoted=items))
            self._ledger.link(links)

    def note_stored(self, session_id: str, user_id: str | None) -> None:
        """An overridden `add` may have stored the turn under other ids than its own."""
        if self._ledger and self._thread.id and self._root and session_id not in self._links:
            with self._reporting():
                seen = self._ledger.histories([session_id])[session_id].count
                self._ledger.link([self._new_link(session_id, user_id)._replace(seen=seen)])

    def has_lost_any(self, request: StoreRequest) -> bool:
        """For a turn that is not stored: whether anything that its model was shown has been erased since."""
        if self._own_sessions and not self.is_forgotten:
            with self._reporting():
                return loss_of(self._memory._log, request, self._ids.session_id) is not Loss.NOTHING
        return self.is_forgotten

    def revise_inner(self, messages: Keyed, recent: Collection[str], *, is_behind: bool) -> Revisions:
        """For the thread of a graph inside the agent. `recent` are the keys of what this turn has saved there.

        What that graph was told in other words cannot be traced. So if it `is_behind` an erasure, it keeps of earlier
        turns only what the agent's own thread shows, or the memory holds.
        """
        revisions: Revisions = {}
        with self._reporting():
            held = functools.cache(self._held)
            shown = revising.revised(self._earlier | self._question | self._work, self.revisions)
            untraced = set()
            for key, message in messages.items() if is_behind else ():
                is_spared = key in recent and not self.is_forgotten and not is_summary(message)
                if not (is_spared or key in shown or key in held().by_key or digest(key) in self._erased):
                    untraced.add(key)
            last = revising.last_turn(messages)
            running = last if any(key in recent for key in last) else {}
            earlier = {key: message for key, message in messages.items() if key not in running}
            revisions = revising.revise_turns(earlier, self._erased, untraced, held)
            # The turn that goes on still needs something to answer, and its calls.
            for key, message in running.items():
                if message.type == "human" and (key in untraced or (self.is_forgotten and is_behind)):
                    revisions |= revising.revise_question({key: message}, [digest(key)], held())
            if self.is_forgotten and is_behind:
                revisions |= revising.revise_work(running)
            # Its input may bring the agent's messages again, and any that it no longer had would then come last.
            revisions |= {key: shown[key] for key in revisions if key in shown}
        revisions |= self.revise_searches(revising.revised(messages, revisions))
        return {key: new for key, new in revisions.items() if new != messages[key]}

    def revise_searches(self, messages: Keyed) -> Revisions:
        """For messages that were not among the agent's when the turn began."""
        if self._ledger and self._own_sessions:
            with self._reporting():
                quoted = revising.sessions_quoted(messages)
                if unchecked := [name for name in quoted if name not in self._histories]:
                    self._memory._expire(unchecked)
                return revising.revise_searches(messages, self._ledger.histories(quoted))
        return {}

    def held_of(self, message_ids: Collection[str]) -> list[str]:
        """Those that the turn's session has."""
        if self._ledger and message_ids:
            with self._reporting():
                return [record.id for record in self._memory._log.find(self._ids.session_id, list(message_ids))]
        return []

    def withdraw(self, keys: Iterable[str]) -> None:
        """Have later turns show these messages only as far as the memory holds them."""
        if self._ledger and self._own_sessions:
            with self._reporting():
                digests = [digest(key) for key in keys if has_id(key)]
                self._ledger.record(self._ids.session_id, Erasure(digests, is_echo=True))

    def _read_links(self, ledger: Ledger) -> list[Link]:
        if self._root is None:
            return anchored_links(ledger, self._thread)
        return [link for link in ledger.links(thread_id=self._thread.id) if link.root == self._root]

    def _followed(self, session_id: str) -> int:
        marker = self._thread.marker
        if marker and marker.ids.session_id == session_id:
            return marker.seen
        return self._links[session_id].seen if session_id in self._links else self._histories[session_id].count

    def _follow(self, followed: dict[str, int], began_earlier: bool) -> None:
        erased = {item for name in self._own_sessions for item in self._histories[name].digests}
        news = [item for name in self._own_sessions if (item := self._histories[name].since(followed[name]))]
        is_whole, new = any(item.is_whole for item in news), {item for each in news for item in each.digests}
        if began_earlier and (is_whole or not new.isdisjoint(map(digest, self._question))):
            self.is_forgotten = True
        echoes = self._echoes(new, is_whole, began_earlier) if news else []
        echoes += self._as_old_as_expired(followed)
        if echoes := [key for key in echoes if digest(key) not in erased]:
            erased.update(map(digest, echoes))
            self.withdraw(echoes)
        self._erased = erased

        held = functools.cache(self._held)
        by_words = self._by_words() if self.has_erasures else set()
        revisions = revising.revise_searches(self._earlier | self._work, self._histories)
        revisions |= revising.revise_turns(self._earlier, erased, by_words, held)
        # A question that the user is asking just now is shown, even if its session has gone.
        if self.is_forgotten and (self._resumes or not erased.isdisjoint(map(digest, self._question))):
            revisions |= revising.revise_question(self._question, erased | set(map(digest, self._question)), held())
            revisions |= revising.revise_work(self._work)
        self.revisions = revising.with_chain_broken(self._earlier, revisions)

    def _echoes(self, new: set[str], is_whole: bool, began_earlier: bool) -> list[str]:
        """The keys of messages that the memory never held, and that may repeat what it has newly erased."""
        if is_whole:
            return list(self._earlier)
        echoes = []
        later: set[str] = set()
        for key, message in reversed(self._earlier.items()):
            if is_summary(message) and not new <= later:  # A summary may repeat anything but what comes after it.
                echoes.append(key)
            later.add(digest(key))
        if new and new.isdisjoint(map(digest, self._earlier)):
            # The thread may have it under an id that `add` never saw.
            held = self._held()
            for key, message in self._earlier.items():
                if revising.is_speech(message) and key not in held.by_key and wording(message) not in held.wordings:
                    echoes.append(key)
        if not self._thread.finished and not began_earlier:  # That turn never checked its own reply.
            echoes += list(revising.last_turn(self._earlier))
        return echoes

    def _as_old_as_expired(self, followed: dict[str, int]) -> list[str]:
        """The keys of messages that precede one that has newly expired. The memory may never have held them."""
        histories = self._histories
        news = [item for name in self._own_sessions if (item := histories[name].since(followed[name], is_expiry=True))]
        keys, expired = list(self._earlier), {item for each in news for item in each.digests}
        last = max((place for place, key in enumerate(keys) if digest(key) in expired), default=0) if news else 0
        summaries = [key for key in keys if is_summary(self._earlier[key])] if news else []
        return keys[:last] + summaries

    def _by_words(self) -> set[str]:
        return {key for key in self._thread.messages if not has_id(key) or not self._thread.has_stored_ids}

    def _held(self) -> Held:
        return Held(
            [record for name in self._own_sessions for record in self._memory._records(name) if record.role != ACTION]
        )

    def _update_links(self, began_earlier: bool) -> None:
        assert self._ledger is not None
        if self._root is None:
            anchors = {digest(key) for key in revising.revised(self._thread.messages, self.revisions)}
            kept = [link.root for link in self._links.values() if link.root in anchors]
            self._root = next(iter(kept or [digest(key) for key in self._question if has_id(key)]), None)
        if not self._thread.id or not self._root:
            return
        links = {name: link._replace(root=self._root) for name, link in self._links.items()}
        own, old = self._new_link(self._ids.session_id, self._ids.user_id), links.get(self._ids.session_id)
        if old is None or (own.user and not old.user):
            links[own.session_id] = own._replace(seen=self.seen)
        if not began_earlier:
            links = {name: link._replace(seen=self._histories[name].count) for name, link in links.items()}
        changed, self._links = [link for name, link in links.items() if link != self._links.get(name)], links
        self._ledger.link(changed)

    def _new_link(self, session_id: str, user_id: str | None) -> Link:
        assert self._thread.id and self._root
        return new_link(self._thread.id, self._root, session_id, user_id, is_saved=self._thread.is_surely_saved)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A user's backend can raise anything.
            logger.warning("This turn's thread could not be kept in step with the memory. %s", with_frames(error))
            self.errors = list(dict.fromkeys([*self.errors, describe(error)]))
