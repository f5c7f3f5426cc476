"""Which result answers which tool call, and which request led to it. Each is a message, which can be erased alone."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Rows, Table
from conversational.recall.items import KEPT, RESULT, USER, Flag


def with_calls_as_their_results(messages: Table, items: Table, order: Rows) -> Rows:
    """Each item's row; but for a call, that of its result. `order` has the rows session by session."""
    rows: Rows = items["message"].copy()
    is_result = messages["role"][order] == RESULT
    callers = _latest(order, ~is_result)[is_result]
    results, calls = order[is_result], np.flatnonzero(items["flags"] & int(Flag.CALL))
    keys = np.where(messages["session"][callers] == messages["session"][results], callers, -1)
    found = _look_up(_paired(keys, messages["answers"][results]), results, _paired(rows[calls], items["call"][calls]))
    rows[calls] = np.where(found >= 0, found, rows[calls])
    return rows


def requests_of(messages: Table, order: Rows, sitting: Rows) -> Rows:
    """For each row, the user's last message before it in its sitting, or -1.

    A kept action is stored before the rest of its turn, so its request is the user's last message of that turn.
    """
    requests = np.full(len(sitting), -1)
    is_users = messages["role"][order] == USER
    latest = _latest(order, is_users)
    requests[order] = np.where(sitting[latest] == sitting[order], latest, -1)
    if len(kept := order[messages["role"][order] == KEPT]):
        turns, asked = _paired(messages["session"], messages["turn_id"]), order[is_users][::-1]
        requests[kept] = _look_up(turns[asked], asked, turns[kept])
    return requests


def _latest(order: Rows, is_wanted: NDArray[np.bool_]) -> Rows:
    """For each place in `order`, the latest wanted row up to there, or -1."""
    places = np.maximum.accumulate(np.where(is_wanted, np.arange(len(order)), -1))
    rows: Rows = np.append(order, -1)[places]
    return rows


def _paired(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.int64]:
    keys: NDArray[np.int64] = first.astype(np.int64) << 32 | second
    return keys


def _look_up(keys: NDArray[Any], values: Rows, wanted: NDArray[Any]) -> Rows:
    """The first value of each wanted key, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    by_key = np.argsort(keys, kind="stable")
    places = by_key[keys.searchsorted(wanted, sorter=by_key).clip(max=len(keys) - 1)]
    return np.where(keys[places] == wanted, values[places], -1)
