"""Messages that are chosen by when they were said: a spread over a stretch of time, or the end of the last sitting."""

from __future__ import annotations

from itertools import zip_longest

import numpy as np

from conversational.recall.columns import Mask, Rows, best_of
from conversational.recall.items import ASSISTANT, USER, Flag
from conversational.recall.rank import Ranking, closeness_in_time

_MOST_CONSIDERED = 200


def asks_about_a_time(ranking: Ranking) -> bool:
    """Whether the query asks what was said at some time, and names no subject."""
    query, intent = ranking.query, ranking.query.intent
    return not query.speakers and (intent.start > 0.5 or (bool(query.periods) and intent.period + intent.resume > 0.5))


def spread(ranking: Ranking, hidden: Mask, limit: int) -> list[int]:
    """Rows from the time asked about. Its sittings take turns, and the user's messages come before the replies."""
    catalog, query, layout = ranking.catalog, ranking.query, ranking.catalog.layout
    messages = catalog.messages
    if query.periods:
        inside = closeness_in_time(catalog, query) == 1
    else:
        first = layout.order[messages["at"][layout.order].argmin()]
        inside = layout.sitting[:-1] == layout.sitting[first]
    inside &= ~hidden & (messages["items"] > 0) & ~layout.is_action[:-1]
    rows = np.flatnonzero(inside)
    # A pleasantry is left out, and so is the reply to it.
    asked = np.where((messages["role"][rows] == USER) | (layout.previous[rows] < 0), rows, layout.previous[rows])
    rows = rows[~layout.has(Flag.POLITE | Flag.RESUME)[layout.first_item[asked]]]
    is_users = messages["role"][rows] == USER
    chosen = _in_turns(ranking, rows[is_users], limit)
    return chosen + _in_turns(ranking, rows[~is_users], limit - len(chosen))


def _in_turns(ranking: Ranking, rows: Rows, limit: int) -> list[int]:
    """Each sitting offers first the message that opens it, and then those that say most."""
    layout, messages = ranking.catalog.layout, ranking.catalog.messages
    rows = rows[np.lexsort((messages["seq"][rows], messages["at"][rows]))]
    sittings = list(dict.fromkeys(layout.sitting[rows].tolist()))
    worth = layout.best_by_message(layout.lasting) + layout.best_by_message(ranking.keywords)
    worth += np.minimum(layout.length, 12) / 12
    offers = []
    for place in np.unique(np.linspace(0, len(sittings) - 1, min(len(sittings), limit)).round()).astype(int):
        own = rows[layout.sitting[rows] == sittings[place]]
        offers.append([int(own[0]), *own[1:][best_of(worth[own[1:]], limit)].tolist()])
    return [row for turn in zip_longest(*offers) for row in turn if row is not None][:limit]


def where_it_stopped(ranking: Ranking, hidden: Mask, limit: int) -> list[int]:
    """For a request to carry on: the end of the last sitting, and its first request, which names its subject."""
    rows = end_of_last_sitting(ranking, hidden, _MOST_CONSIDERED)
    chosen = list(dict.fromkeys([*rows[:2], *rows[-1:], *rows[2:]]))[:limit]
    return chosen if len(rows) > limit else rows


def end_of_last_sitting(ranking: Ranking, hidden: Mask, limit: int) -> list[int]:
    """The latest rows of the latest sitting in which something was said, latest first."""
    layout, messages = ranking.catalog.layout, ranking.catalog.messages
    latest = best_of(np.where(hidden | (messages["items"] == 0), -np.inf, messages["at"]), _MOST_CONSIDERED)
    if len(latest):  # All that share the last one's time, as imported messages do.
        latest = np.flatnonzero(~hidden & (messages["items"] > 0) & (messages["at"] >= messages["at"][latest[-1]]))
    rows: list[int] = []
    replies: list[int] = []
    for row in latest[np.lexsort((messages["seq"][latest], messages["at"][latest]))[::-1]][:_MOST_CONSIDERED].tolist():
        if len(rows) >= limit or (rows and layout.sitting[row] != layout.sitting[rows[0]]):
            break
        if messages["role"][row] == ASSISTANT and not layout.is_action[row]:
            replies.append(row)
        elif messages["role"][row] == USER:
            # A goodbye, or an earlier "where were we?", is not where the work stopped.
            if not layout.has(Flag.POLITE | Flag.RESUME)[layout.first_item[row]]:
                rows += [*(reply for reply in replies[:1] if layout.sitting[reply] == layout.sitting[row]), row]
            replies = []
    return rows[:limit]
