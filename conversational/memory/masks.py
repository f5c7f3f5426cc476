"""Which of a catalog's messages one search may give. Every filter is applied here, to the catalog that is ranked."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from conversational.digests import number_for, wording_of
from conversational.memory.searching import Limits
from conversational.recall.branches import Branch, Lineage
from conversational.recall.catalog import Catalog
from conversational.recall.columns import Mask
from conversational.recall.items import KEPT, PRIVATE_TAG, USER, hash_of, tag_of
from conversational.records import Record


class Masks(NamedTuple):
    """The messages that are filtered out or on an abandoned branch, and those that the agent has anyway."""

    excluded: Mask
    in_view: Mask

    @property
    def hidden(self) -> Mask:
        return self.excluded | self.in_view


def masks_of(catalog: Catalog, limits: Limits) -> Masks:
    messages, excluded = catalog.messages, abandoned(catalog, limits.supplied.session_id, limits.branch)
    for key, choices in (limits.bounds.where or {}).items():
        tagged = np.isin(catalog.tags["tag"], np.array([tag_of(key, choice) for choice in choices], np.uint64))
        excluded |= ~np.isin(messages["seq"], catalog.tags["seq"][tagged])
    if limits.is_shared:
        excluded |= np.isin(messages["seq"], catalog.tags["seq"][catalog.tags["tag"] == tag_of(PRIVATE_TAG, True)])
    if limits.bounds.after is not None:
        excluded |= messages["at"] < limits.bounds.after
    if limits.bounds.before is not None:
        excluded |= messages["at"] >= limits.bounds.before
    if limits.last_seq is not None:
        excluded |= messages["seq"] > limits.last_seq
    return Masks(excluded, _in_view(catalog, limits) & ~excluded)


def abandoned(catalog: Catalog, session_id: str, running: Branch | None) -> Mask:
    """Only the threads that have gone back on a turn are walked through."""
    messages, mask = catalog.messages, np.zeros(len(catalog), bool)
    forked = catalog.layout.forked_sessions
    if running:
        is_ahead = (messages["depth"] >= running.depth) & (messages["thread"] == hash_of(running.root))
        if catalog.session_numbers.get(session_id) in forked or is_ahead.any():
            forked = forked - {catalog.session_numbers.get(session_id)}
            mask[catalog.rows_of(_lineage(catalog, session_id).abandoned(session_id, running))] = True
    for number in forked:
        rows = np.flatnonzero(messages["session"] == number)
        state = len(rows), int(messages["seq"][rows].max())
        if catalog.abandoned.get(number, (None,))[0] != state:
            catalog.abandoned[number] = state, _lineage(catalog, catalog.session_ids[number]).abandoned()
        mask[catalog.rows_of(catalog.abandoned[number][1])] = True
    return mask


def _lineage(catalog: Catalog, session_id: str) -> Lineage:
    rows = np.flatnonzero(catalog.in_session(session_id))
    seqs, roles, branches = (catalog.messages[name][rows].tolist() for name in ("seq", "role", "branch"))
    records = [
        Record(seq, session_id, "", "", 0, "user" if role == USER else "", None, "", "", branch.decode())
        for seq, role, branch in zip(seqs, roles, branches, strict=True)
    ]
    return Lineage(sorted(records))


def _in_view(catalog: Catalog, limits: Limits) -> Mask:
    messages, supplied, in_view = catalog.messages, limits.supplied, np.zeros(len(catalog), bool)
    shown = catalog.rows_of(limits.window.seqs)
    in_view[shown] = True
    if len(catalog.session_ids) > 1 and len(shown):  # A copied session has the window's messages too.
        alike = np.flatnonzero(messages["at"] >= messages["at"][shown].min())
        said = set(zip(messages["at"][shown].tolist(), messages["wording"][shown].tolist(), strict=True))
        in_view[alike] = [
            pair in said
            for pair in zip(messages["at"][alike].tolist(), messages["wording"][alike].tolist(), strict=True)
        ]
    if supplied.wordings:
        wordings = np.array([wording_of(*pair) for pair in supplied.wordings], np.uint64)
        in_view |= np.isin(messages["wording"], wordings) & ~catalog.layout.is_action[:-1]  # Many say only "OK".
    if supplied.results and catalog.layout.has_actions:
        is_kept = (messages["role"] == KEPT) & catalog.in_session(supplied.session_id)
        in_view |= is_kept & np.isin(messages["answers"], [hash_of(name) for name in supplied.results])
    # Earlier messages match by id, as they may be in other words before redaction. A question also needs equal text.
    if supplied.earlier_ids:
        ids = np.array([number_for(name) for name in supplied.earlier_ids], np.uint64)
        in_view |= np.isin(messages["id"], ids) & catalog.in_session(supplied.session_id)
    for name, pair in supplied.question_ids.items():
        is_same = (messages["id"] == np.uint64(number_for(name))) & (
            messages["wording"] == np.uint64(wording_of(*pair))
        )
        in_view |= is_same & catalog.in_session(supplied.session_id)
    return in_view
