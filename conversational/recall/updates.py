"""The one rule for facts that change: a sentence comes with the later ones that may have outdated it.

Nothing here knows which of them is true. They are shown dated, and the model decides.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from conversational.recall.columns import best_of, products, ranges, unit
from conversational.recall.rank import Ranking

# Two sentences are linked if their similarity, with these added, reaches `_LINKED`.
_CHANGE, _SAME_KIND, _SHARED_TERM, _NEXT_TURN, _LINKED = 0.33, 0.05, 0.08, 0.35, 0.7
# The similarity that is assumed where there are no vectors to tell.
_UNKNOWN = 0.46
# So many later sentences are tried: those that rank highest for the query, with a lead for announcing a change.
_TRIED, _LEAD = 200, 3.0


def later_words(ranking: Ranking, sentences: Sequence[int]) -> dict[int, list[int]]:
    """For each of these items, the likeliest and the latest of the sentences that are linked to it."""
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
        if catalog.judge:
            kinds = products(vectors, [unit(catalog.judge.needed_by(vector)) for vector in asked])
            spread = np.maximum(kinds.std(axis=1, keepdims=True), 0.1)
            strength += _SAME_KIND * catalog.judge.trust * (kinds - kinds.mean(axis=1, keepdims=True)) / spread
    strength += layout.change[tried] * (_CHANGE + 2 * _NEXT_TURN * (theirs == layout.nearby[3][own]))
    counts = catalog.items["terms"][tried]
    terms, owners = (
        catalog.postings.terms.values[ranges(layout.first_term[tried], counts)],
        np.arange(len(tried)).repeat(counts),
    )

    found = {}
    is_later = (at[theirs] > at[own]) | ((at[theirs] == at[own]) & (seq[theirs] > seq[own]))
    for number, item in enumerate(sentences):
        is_shared = (terms == np.array([*catalog.terms_of(range(item, item + 1))], np.uint32)[:, None]).any(axis=0)
        link = strength[number] + _SHARED_TERM * np.minimum(np.bincount(owners[is_shared], minlength=len(tried)), 2)
        linked = np.flatnonzero(is_later[number] & (link >= _LINKED))
        if len(linked):
            found[item] = list(dict.fromkeys(tried[[linked[link[linked].argmax()], linked[-1]]].tolist()))
    return found
