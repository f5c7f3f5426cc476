"""From a ranking to what is shown of an action: its call, the part of its result that bears on the query, its
request, and the latest action on the same thing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from conversational.recall.columns import Mask, Rows, best_of
from conversational.recall.items import KEPT, Flag
from conversational.recall.passages import Span
from conversational.recall.quotes import NEXT_TO_A_MATCH, ActionParts, Quote
from conversational.recall.rank import Ranking
from conversational.records import ACTION

LATEST_ACTIONS = 5

_REQUEST_TOKENS = 32
# A long call or result opens with what it is about. So much of that is shown before the part that was chosen.
_OPENING_CHARS = 80
# An id that so many actions have, such as the customer's, is followed only for lack of a rarer one.
_COMMON_ID = 8
_IDS_FOLLOWED = 2
# A long result gives one more part for each of these that its score is within, of the best of all.
_WITHOUT_ROOM, _WITH_ROOM = (1.0,), (1.0, 2.0, 3.0)


class Actions:
    """`hidden` marks the messages that may not come back. With a profile, a prompt `has_room` for more."""

    def __init__(self, ranking: Ranking, hidden: Mask, *, has_room: bool = False) -> None:
        self._top = float(ranking.score.max(initial=-np.inf))
        self._more_parts_within = _WITH_ROOM if has_room else _WITHOUT_ROOM
        self._ranking, self._hidden = ranking, hidden
        self._catalog, self._layout = ranking.catalog, ranking.catalog.layout

    def latest(self, session_id: str, *, only_kept: bool) -> list[Quote]:
        """Latest first."""
        messages, layout = self._catalog.messages, self._layout
        is_wanted = (messages["role"] == KEPT) if only_kept else layout.is_action[:-1] & (layout.length[:-1] > 0)
        seqs = np.where(is_wanted & self._catalog.in_session(session_id), messages["seq"], -np.inf)
        rows = best_of(seqs, LATEST_ACTIONS)
        return [self._quote(Quote(row, ACTION), self._items_of(row)) for row in rows[~self._hidden[rows]].tolist()]

    def last_beside(self, rows: Sequence[int], template: Quote) -> list[Quote]:
        """The last action of each of these messages' sittings, latest first."""
        layout, found = self._layout, dict[int, int]()
        is_wanted = layout.is_action[:-1] & ~self._hidden & np.isin(layout.sitting[:-1], layout.sitting[list(rows)])
        for row in reversed(np.flatnonzero(is_wanted & (layout.length[:-1] > 0)).tolist()):
            found.setdefault(int(layout.sitting[row]), row)
        return [self._quote(template._replace(row=row), self._items_of(row)) for row in found.values()]

    def quote(self, chosen: Quote) -> Quote:
        """`chosen` has the action's row, its reason and its measures."""
        items = self._items_of(chosen.row)
        quote = self._quote(chosen, items)
        assert quote.action is not None
        later = [
            self._quote(Quote(row, ACTION, similarity=chosen.similarity), self._items_of(row), item)
            for row, item in self._follow_ups(chosen.row, items).items()
        ]
        return quote._replace(action=quote.action._replace(later=later))

    def _items_of(self, row: int) -> Rows:
        """Those of its call and of its result that may be shown."""
        return np.flatnonzero((self._layout.message == row) & (self._ranking.score > -np.inf))

    def _quote(self, chosen: Quote, items: Rows, wanted: int | None = None) -> Quote:
        is_call = self._layout.has(Flag.CALL)[items]
        call, result = items[is_call], items[~is_call & self._layout.of_action[items]]
        call_row = int(self._catalog.items["message"][call[0]]) if len(call) else chosen.row
        request, partner = int(self._layout.previous[chosen.row]), None
        if request >= 0 and not self._hidden[request]:
            partner = Quote(request, NEXT_TO_A_MATCH, max_tokens=_REQUEST_TOKENS, similarity=chosen.similarity)
        below = self._top - (chosen.score or -np.inf)
        count = 1 + sum(below <= within for within in self._more_parts_within)
        parts = ActionParts(call_row, self._spans(call, wanted, count), self._spans(result, wanted, count))
        return chosen._replace(span=None, partner=partner, action=parts)

    def _spans(self, items: Rows, wanted: int | None, count: int) -> list[Span]:
        """The opening of a call or a result, and its best items."""
        if not len(items):
            return []
        start, end = self._catalog.items["start"], self._catalog.items["end"]
        best = (
            [wanted]
            if wanted is not None and wanted in items
            else sorted(items[best_of(self._ranking.score[items], count)].tolist())
        )
        opening = int(start[items[0]]), int(min(end[items[0]], start[items[0]] + _OPENING_CHARS))
        return [opening, *zip(start[best].tolist(), end[best].tolist(), strict=True)]

    def _best(self, items: Rows) -> int:
        return int(items[self._ranking.score[items].argmax()])

    def _follow_ups(self, row: int, items: Rows) -> dict[int, int]:
        """For the rarest ids in what is shown of an action, the latest action that has one, and the item that does."""
        catalog, layout = self._catalog, self._layout
        is_call = layout.has(Flag.CALL)[items]
        shown = [self._best(part) for part in (items[is_call], items[~is_call]) if len(part)]
        codes = np.unique(self._codes(shown))
        positions, found = catalog.postings.find(codes)
        having = catalog.postings.items.values[positions]
        is_visible = self._ranking.score[having] > -np.inf
        at, seq = catalog.messages["at"], catalog.messages["seq"]
        candidates = []
        for number in range(len(codes)):
            own = having[is_visible & (found == number)]
            rows = layout.message[own]
            last = int(np.lexsort((~layout.has(Flag.CALL)[own], seq[rows], at[rows]))[-1]) if len(own) else None
            if last is not None and rows[last] != row:
                candidates.append((len(np.unique(rows)), int(rows[last]), int(own[last])))
        followed = [
            (later, item) for n, (count, later, item) in enumerate(sorted(candidates)) if not n or count < _COMMON_ID
        ]
        return dict(list(dict(followed).items())[:_IDS_FOLLOWED])

    def _codes(self, items: Sequence[int]) -> np.ndarray:
        terms, counts = self._catalog.postings.terms.values, self._catalog.items["codes"]
        first = self._layout.first_term
        return np.concatenate([terms[:0], *(terms[first[item] : first[item] + counts[item]] for item in items)])
