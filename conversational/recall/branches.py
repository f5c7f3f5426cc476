"""Which stored turns a forked checkpoint has left behind."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from conversational.records import ACTION, Record

_MAX_CHARS = 56


class Branch(NamedTuple):
    """A turn's place in a checkpointed thread. `root` is random, since thread ids outlive an in-memory checkpointer."""

    root: str
    depth: int
    key: str
    parent: str
    # False if it began at the thread's latest turn. Another turn in its place then merely ran at the same time.
    may_be_fork: bool = True

    def __str__(self) -> str:
        return f"{self.root}:{self.depth}:{self.key}:{self.parent}{'' if self.may_be_fork else ':next'}"

    @classmethod
    def parse(cls, text: str) -> Branch:
        root, depth, key, parent = text.removesuffix(":next").split(":")
        return cls(root, int(depth), key, parent, not text.endswith(":next"))


def parse_branch(text: str) -> Branch | None:
    """None for a record that has none. A damaged one costs only its turn's place in the thread."""
    try:
        branch = Branch.parse(text)
    except ValueError:
        return None
    return branch if text.isascii() and len(text) <= _MAX_CHARS and 0 <= branch.depth < 2**31 else None


class Lineage:
    """The stored turns of each checkpointed thread, as a tree. A session's latest records are enough to place those."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._threads: dict[tuple[str, str], dict[str, tuple[Branch, list[int]]]] = {}
        self._forked: set[tuple[str, str]] = set()
        self._answered: set[str] = set()
        for record in records:
            if record.branch and record.role != ACTION and (branch := parse_branch(record.branch)):
                if record.role != "user":
                    self._answered.add(branch.key)
                thread = (record.session_id, branch.root)
                turns = self._threads.setdefault(thread, {})
                if branch.key not in turns and self._leaves_the_tip(thread, branch):
                    self._forked.add(thread)
                turns.setdefault(branch.key, (branch, []))[1].append(record.seq)

    def placed(self, session_id: str, running: Branch) -> Branch:
        """The branch of a turn that is starting, with whether it goes back on a turn that is stored."""
        thread = (session_id, running.root)
        if not self._leaves_the_tip(thread, running):
            return running._replace(may_be_fork=False)
        tip = next(reversed(self._threads[thread].values()))[0]
        # A question that was stored without its reply is still in the thread, and is not gone back on.
        return running._replace(may_be_fork=running.depth < tip.depth or tip.key in self._answered)

    def _leaves_the_tip(self, thread: tuple[str, str], branch: Branch) -> bool:
        turns = self._threads.get(thread)
        return turns is not None and bool(turns) and branch.depth <= next(reversed(turns.values()))[0].depth

    def abandoned(self, session_id: str | None = None, running: Branch | None = None) -> set[int]:
        """The `seq`s off the current branch: that of the running turn, or else of each thread's latest."""
        heads: dict[tuple[str, str], Branch | None] = dict.fromkeys(self._forked)
        if session_id and running:
            thread = (session_id, running.root)
            if thread in self._forked or self._leaves_the_tip(thread, running):
                heads[thread] = running
        return {seq for thread, head in heads.items() for seq in self._off_branch(thread, head)}

    def _off_branch(self, thread: tuple[str, str], head: Branch | None) -> Iterable[int]:
        turns = self._threads[thread]
        on_branch = {head.depth: head} if head else {}
        others = []
        for branch, seqs in reversed(turns.values()):
            if head and branch.key == head.key:
                continue  # The running turn's own question, stored ahead.
            # A turn that failed or was forgotten breaks the chain. Any earlier one then stands in for it.
            if head is None or (branch.key == head.parent if head.parent in turns else branch.depth < head.depth):
                head = on_branch[branch.depth] = branch
            else:
                others.append((branch, seqs))
        concurrent: set[str] = set()
        abandoned: set[str] = set()
        for branch, seqs in reversed(others):
            rival = on_branch.get(branch.depth)
            ran_beside = branch.parent in concurrent or (rival is not None and not rival.may_be_fork)
            if ran_beside and not branch.may_be_fork and branch.parent not in abandoned:
                concurrent.add(branch.key)
            else:
                abandoned.add(branch.key)
                yield from seqs
