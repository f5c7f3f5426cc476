"""Which stored turns a forked checkpoint has left behind."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from conversational.records import Record


class Branch(NamedTuple):
    """A turn's place in a checkpointed thread. `root` is random, since thread ids outlive an in-memory checkpointer."""

    root: str
    depth: int
    key: str
    parent: str

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Branch:
        root, depth, key, parent = text.split(":")
        return cls(root, int(depth), key, parent)


class Lineage:
    def __init__(self) -> None:
        self._threads: dict[tuple[str, str], dict[str, tuple[Branch, list[int]]]] = {}
        self._forked: set[tuple[str, str]] = set()

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            if record.branch:
                branch = Branch.parse(record.branch)
                thread = (record.session_id, branch.root)
                turns = self._threads.setdefault(thread, {})
                if branch.key not in turns and self._leaves_the_tip(thread, branch):
                    self._forked.add(thread)
                turns.setdefault(branch.key, (branch, []))[1].append(record.seq)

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
        for branch, seqs in reversed(turns.values()):
            # A turn that failed or was forgotten breaks the chain. Any earlier one then stands in for it.
            if head is None or (branch.key == head.parent if head.parent in turns else branch.depth < head.depth):
                head = branch
            else:
                yield from seqs
