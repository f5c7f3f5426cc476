"""The one rule for facts that change: a sentence comes with the later ones that may have outdated it.

Nothing here knows which of them is true. They are shown dated, and the model decides.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from conversational.recall.catalog import Catalog
from conversational.recall.columns import Rows, Scores, best_of, products, ranges, unit
from conversational.recall.rank import Ranking

# Two sentences are linked if their similarity, with these added, reaches `_LINKED`.
_CHANGE, _SAME_KIND, _SHARED_TERM, _NEXT_TURN, _LINKED = 0.33, 0.05, 0.08, 0.35, 0.7
# The similarity that is assumed where there are no vectors to tell.
_UNKNOWN = 0.46
# So many later sentences are tried: those that rank highest for the query, with a lead for announcing a change.
_TRIED, _LEAD = 200, 3.0


def later_words(ranking: Ranking, sentences: Sequence[int], *, in_doubt: bool = False) -> dict[int, list[int]]:
    """For each of these items, the likeliest and the latest of the sentences that are linked to it.

    `in_doubt` says that vectors may bring two sentences together, but are not trusted to keep them apart.
    """
    catalog, layout = ranking.catalog, ranking.catalog.layout
    if not sentences:
        return {}
    matters = np.maximum(layout.lasting, layout.change) > 0.3
    tried = best_of(np.where(matters, ranking.score + _LEAD * layout.change, -np.inf), _TRIED)
    if not len(tried):
        return {}
    older, at, seq = np.array(sentences), catalog.messages["at"], catalog.messages["seq"]
    tried = tried[np.lexsort((seq[layout.message[tried]], at[layout.message[tried]]))]
    theirs, own = layout.message[tried], layout.message[older][:, None]

    strength = np.full((len(older), len(tried)), _UNKNOWN)
    if catalog.dimensions:
        vectors, asked = catalog.vectors_of(tried), unit(catalog.vectors_of(older))
        is_known = ranking.meaning.is_known[tried] & ranking.meaning.is_known[older][:, None]
        strength = np.where(is_known, ranking.scale.similarity(products(vectors, asked)), strength)
        if in_doubt:
            strength = np.maximum(strength, _UNKNOWN)
        if catalog.judge:
            kinds = products(vectors, unit(catalog.judge.needed_by(asked)))
            spread = np.maximum(kinds.std(axis=1, keepdims=True), 0.1)
            strength += _SAME_KIND * catalog.judge.trust * (kinds - kinds.mean(axis=1, keepdims=True)) / spread
    strength += layout.change[tried] * (_CHANGE + 2 * _NEXT_TURN * (theirs == layout.nearby[3][own]))
    strength += _SHARED_TERM * np.minimum(_shared_terms(catalog, older, tried), 2)
    is_later = (at[theirs] > at[own]) | ((at[theirs] == at[own]) & (seq[theirs] > seq[own]))
    strength[~is_later | (strength < _LINKED)] = 0
    likeliest, latest = tried[strength.argmax(axis=1)], tried[::-1][(strength[:, ::-1] > 0).argmax(axis=1)]
    return {
        sentences[number]: list(dict.fromkeys([int(likeliest[number]), int(latest[number])]))
        for number in np.flatnonzero(strength.any(axis=1)).tolist()
    }


def _shared_terms(catalog: Catalog, older: Rows, later: Rows) -> Scores:
    """A row for each older item, with how many of each later one's terms it has."""
    counts = catalog.items["terms"][later]
    terms = catalog.postings.terms.values[ranges(catalog.layout.first_term[later], counts)]
    owners, shared = np.arange(len(later)).repeat(counts), []
    for item in older.tolist():
        own = np.fromiter(catalog.terms_of(range(item, item + 1)), np.uint32)
        shared.append(np.bincount(owners[(terms == own[:, None]).any(axis=0)], minlength=len(later)))
    return np.array(shared)
