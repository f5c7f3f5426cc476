"""Which later statements may have changed an earlier one. Nothing here knows which of them is true."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Rows
from conversational.recall.scale import Scale
from conversational.recall.statements.table import Statements

# Two statements are linked if their similarity, with these added, reaches `_LINKED`. Chosen on the lives of
# benchmarks/answerable.py, without the held-out one.
_SAME_TOPIC, _SHARED_TERM, _ANNOUNCES_CHANGE, _LINKED = 0.22, 0.09, 0.17, 0.75
_MOST_SHARED_TERMS = 2
# Where vectors tell nothing, a shared word stands for this much similarity, and the topic for the rest.
_WORD_FOR_A_VECTOR = 0.25
_SURELY_PASSING = -2.5
# So many of the likeliest, and as many of the latest, are tried for each statement; and so many are kept.
_TRIED, _KEPT = 8, 3

# For a row, its later rows, each with the strength of its link.
_Found = dict[int, dict[int, float]]


class Links:
    """Comparing a statement with all later ones is the costly part of a profile, so the results are kept.

    As statements are added, only those are compared. Everything is dropped when the table is rearranged.
    """

    def __init__(self, statements: Statements) -> None:
        self._statements = statements
        self._found: _Found = {}
        self._scale = Scale()
        self._arrangement = self._compared = 0

    def of(self, rows: Sequence[int], eligible: NDArray[np.bool_], scale: Scale) -> dict[int, list[int]]:
        """For each row, the likeliest and the latest of its later statements that are `eligible`."""
        settled = self._update(scale)
        self._found |= self._compare([row for row in rows if row not in self._found], np.arange(settled))
        found = {row: self._found[row] for row in rows}
        # Some were not kept. If those that were cannot be shown, the others must be looked for again.
        again = [row for row, links in found.items() if len(links) >= _KEPT and not eligible[list(links)].any()]
        found |= self._compare(again, eligible[:settled].nonzero()[0])
        unsettled = self._compare(rows, eligible[settled:].nonzero()[0] + settled)
        chosen = {}
        for row, links in found.items():
            links = {later: strength for later, strength in (links | unsettled[row]).items() if eligible[later]}
            chosen[row] = list(self._best(links, 1))
        return chosen

    def work_ahead(self, count: int) -> None:
        """Between turns, once a profile has been asked for."""
        if self._found:
            settled = self._update(self._scale)
            lasting = (self._statements.lasting[:settled] > 0).nonzero()[0].tolist()
            self._found |= self._compare([row for row in lasting if row not in self._found][:count], np.arange(settled))

    def _update(self, scale: Scale) -> int:
        """Compare what is kept with the new statements. Returns how many come before the first without a vector."""
        statements = self._statements
        if (self._arrangement, self._scale) != (statements.arrangement, scale):
            self._found, self._compared, self._arrangement, self._scale = {}, 0, statements.arrangement, scale
        waiting = statements.pending.values() if statements.vectors.shape[1] else ()
        settled = min((rows.start for rows in waiting), default=len(statements))
        self._found = self._found if settled >= self._compared else {}
        if settled > self._compared:
            for row, links in self._compare(list(self._found), np.arange(self._compared, settled)).items():
                if links:
                    self._found[row] = self._best(self._found[row] | links, _KEPT)
            for row in range(self._compared, settled) if self._found else ():
                self._found.pop(row, None)  # It was compared before it had its vector.
        self._compared = settled
        return settled

    def _best(self, links: dict[int, float], count: int) -> dict[int, float]:
        if len(links) <= 1:
            return links
        at = self._statements["at"]
        likeliest = sorted(links, key=lambda row: (-links[row], row))[:count]
        return {row: links[row] for row in likeliest + sorted(links, key=lambda row: (at[row], row))[-count:]}

    def _compare(self, rows: Sequence[int], others: Rows) -> _Found:
        table, older = self._statements, np.array(rows, np.intp)
        found: _Found = {row: {} for row in rows}
        if not rows or not len(others := others[table.lasting[others] > _SURELY_PASSING]):
            return found
        at, seq = table["at"], table["seq"]
        others = others[np.lexsort((seq[others], at[others]))]
        main_topic = table.topics[older].argmax(axis=1)
        topic = table.topics[older, main_topic][:, None] * table.topics[others].T[main_topic]
        by_words = ~(table["has_vector"][older][:, None] & table["has_vector"][others])
        if table.judge is None or table.judge.trust < 0.5:
            by_words[:] = True
        # A slice is not copied, which would cost more than the product.
        first, last = others.min(), others.max()
        cosines = (table.vectors[older] @ table.vectors[first : last + 1].T)[:, others - first]
        similarity = np.maximum(self._scale.similarity(cosines), by_words * topic)
        base = similarity + _SAME_TOPIC * topic + _ANNOUNCES_CHANGE * table["announces_change"][others]
        most = base + _MOST_SHARED_TERMS * _SHARED_TERM + _WORD_FOR_A_VECTOR * by_words
        then = at[older][:, None]
        may_link = (most >= _LINKED) & (
            (at[others] > then) | ((at[others] == then) & (seq[others] > seq[older][:, None]))
        )
        for place in may_link.any(axis=1).nonzero()[0].tolist():
            tried = may_link[place].nonzero()[0]
            if len(tried) > 2 * _TRIED:
                tried = np.union1d(tried[np.argpartition(-base[place, tried], _TRIED)[:_TRIED]], tried[-_TRIED:])
            links, terms = {}, table.terms[rows[place]]
            measures = zip(
                others[tried].tolist(), base[place, tried].tolist(), by_words[place, tried].tolist(), strict=True
            )
            for other, strength, has_no_vector in measures:
                shared = min(len(terms & table.terms[other]), _MOST_SHARED_TERMS)
                strength += _SHARED_TERM * shared + (_WORD_FOR_A_VECTOR if shared and has_no_vector else 0)
                if strength >= _LINKED:
                    links[other] = strength
            found[rows[place]] = self._best(links, _KEPT)
        return found
