"""From a ranking to the sentences of a profile: those that must always hold, and the best that are worth saying."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from conversational.recall.actions import Actions
from conversational.recall.columns import Mask, Rows, Scores, best_of, products
from conversational.recall.items import ASSISTANT, Flag
from conversational.recall.quotes import Quote
from conversational.recall.rank import Ranking
from conversational.recall.updates import later_words
from conversational.records import ACTION, STATEMENT

# A sentence is worth saying if its log-odds of lasting reach `_WORTH`, with `_BEARING` added for each standard
# deviation beyond the first by which it bears on the query. For a question of general knowledge, the bar is higher.
_WORTH, _BEARING, _HIGHER_IF_GENERAL = 1.8, 3.5, 1.5
# For the likeliest few, even odds are enough. They are more if the query is surely a personal one.
_EVEN, _FEW, _MORE_IF_PERSONAL = 0.0, 12, 24
# All of the query's terms stand for so many standard deviations.
_KEYWORDS_FOR_BEARING = 5
# One that is this likely to hold always comes first, in up to this share of the profile.
_ALWAYS, _ALWAYS_SHARE = 0.6, 0.2
# So many of the best passages come for their own sake, if their scores are this near to the best of all.
_BEST_PASSAGES, _WITHIN = 40, 6.0
# They also need this score, or where nothing matches, anything would come. A general question asks for more.
_LEAST, _MORE_IF_GENERAL = 2.0, 10.0
# A task seldom needs what merely resembles it, so then their sentences score this much less than they do.
_BELOW_FOR_A_TASK = 1.0
_IMPERSONAL, _ASKS_THE_ASSISTANT = 0.7, 0.5
_NEAR_REPEAT = 0.84
_WITH_UPDATES = 8
# Generous guesses, for how many sentences are worth fetching.
_LEAST_TOKENS, _CHARS_A_TOKEN = 12, 4.5
_FRAGMENT_TERMS, _LOOKED_BACK = 3, 4


def choose_profile(ranking: Ranking, tokens: int, hits: Sequence[Quote], actions: Actions) -> list[list[Quote]]:
    """Groups of sentences, and actions, the most wanted first. There may be more than fit in `tokens`, or none.

    A group is shown whole or not at all. It has a sentence, what that points back to, and what may have changed it.
    """
    catalog, layout = ranking.catalog, ranking.catalog.layout
    is_visible = layout.is_told & np.isfinite(ranking.score)
    count = tokens // _LEAST_TOKENS + 1
    always = _distinct(
        ranking, np.where(is_visible & (layout.always >= _ALWAYS), layout.always + ranking.score / 20, -np.inf), count
    )
    scores = _worth_saying(ranking, is_visible)
    others = _add_best_passages(scores, ranking, is_visible, hits)
    told = _distinct(ranking, np.where(layout.is_sentence, scores, -np.inf), count)
    # The latest of those that say the same has taken the place of the best, so they go by their places.
    best = np.append(told, others)[np.argsort(-np.append(np.sort(scores[told])[::-1], scores[others]), kind="stable")]

    # Nothing that a hit quotes is paid for again.
    chars = catalog.items["end"] - catalog.items["start"]
    first = always[: (chars[always] + 40).cumsum().searchsorted(_ALWAYS_SHARE * _CHARS_A_TOKEN * tokens)]
    wanted = np.array(list(dict.fromkeys([*best[:2], *first, *best, *always])), np.intp)
    is_free = np.isin(layout.message[wanted], [hit.row for hit in hits if layout.passages[hit.row] == 1])
    wanted = wanted[: (chars[wanted] * ~is_free).cumsum().searchsorted(_CHARS_A_TOKEN * tokens) + 1]

    followed = told[:_WITH_UPDATES].tolist() if ranking.query.intent.general < 0.5 else []
    updates = later_words(ranking, followed, in_doubt=catalog.judge is None)
    similarity = ranking.scale.similarity(ranking.meaning.cosine)
    groups = []
    for item in wanted.tolist():
        if layout.of_action[item]:
            measures = float(similarity[item]), None, float(ranking.score[item])
            groups.append([actions.quote(Quote(int(layout.message[item]), ACTION, None, None, False, *measures))])
            continue
        members = dict.fromkeys([item, *_pointed_to(ranking, item), *updates.get(item, ())])
        groups.append([_quote(ranking, member, float(similarity[member])) for member in members])
    return groups


def _add_best_passages(scores: Scores, ranking: Ranking, is_visible: Mask, hits: Sequence[Quote]) -> Rows:
    """Raise the scores of the best passages' sentences. Returns the passages that stand for themselves.

    Those are one of each action, and the assistant's own if the query asks for them. Any other reply is stood for by
    the sentences that it answers.
    """
    layout, intent, task = ranking.catalog.layout, ranking.query.intent, ranking.query.sets_a_task
    if intent.general + intent.polite > _IMPERSONAL or not ranking.query.text:
        return np.zeros(0, np.intp)
    least = max(ranking.score.max() - _WITHIN, _LEAST + _MORE_IF_GENERAL * intent.general)
    is_near = layout.is_passage & (ranking.score > least)
    start, end = ranking.catalog.items["start"], ranking.catalog.items["end"]
    taken, whole = {hit.row for hit in hits}, []
    for passage in best_of(np.where(is_near, ranking.score, -np.inf), _BEST_PASSAGES).tolist():
        row = int(layout.message[passage])
        score = ranking.score[passage] - (0 if layout.of_action[passage] else task * _BELOW_FOR_A_TASK)
        if layout.of_action[passage] or (intent.assistant > _ASKS_THE_ASSISTANT and not layout.by_user[passage]):
            if row not in taken:
                taken.add(row)
                whole.append(passage)
                scores[passage] = score
            continue
        if layout.by_user[passage]:
            own = [n for n in layout.items_of(row) if is_visible[n] and start[passage] <= start[n] < end[passage]]
        else:
            own = [n for n in layout.items_of(layout.previous[row]) if is_visible[n]]
        for sentence in sorted(own, key=lambda n: -ranking.score[n])[: 1 if task > 0.5 else 2]:
            scores[sentence] = max(scores[sentence], ranking.score[sentence], score)
    return np.array(whole, np.intp)


def _worth_saying(ranking: Ranking, is_visible: Mask) -> Scores:
    """The scores of the sentences that last, or that bear on the query. Any other's is minus infinity."""
    layout, meaning = ranking.catalog.layout, ranking.meaning
    is_personal = 1 - ranking.query.intent.general - ranking.query.intent.polite
    bearing = np.maximum(np.maximum(meaning.centred, meaning.needed), _KEYWORDS_FOR_BEARING * ranking.keywords) - 1
    worth = ranking.catalog.items["lasting"] + np.float32(_BEARING * is_personal) * np.maximum(bearing, 0)
    few = _FEW + int(_MORE_IF_PERSONAL * is_personal**4)
    likeliest = ranking.catalog.items["lasting"][best_of(np.where(is_visible, layout.lasting, -np.inf), few)]
    bar = min(max(float(likeliest[-1]), _EVEN), _WORTH) if len(likeliest) == few else _EVEN
    if bar == _WORTH:
        bar += _HIGHER_IF_GENERAL * (1 - is_personal)
    return np.where(is_visible & (worth >= bar), ranking.score, -np.inf)


def _distinct(ranking: Ranking, scores: Scores, count: int) -> Rows:
    """The best items. Of those that say the same, the latest takes the place of the best."""
    catalog, layout = ranking.catalog, ranking.catalog.layout
    items = best_of(scores, 8 * count)
    at, seq = (catalog.messages[name][layout.message[items]] for name in ("at", "seq"))
    age = np.empty(len(items), np.intp)
    age[np.lexsort((items, seq, at))] = np.arange(len(items))
    latest: dict[int, int] = {}
    for place, content in enumerate(catalog.items["content"][items].tolist()):
        if age[place] >= age[latest.setdefault(content, place)]:
            latest[content] = place
    places = np.array(list(latest.values())[:count], np.intp)
    items, age = items[places], age[places]
    if not catalog.dimensions or not len(items):
        return items
    # Near in meaning is not enough: two orders that differ in one number or name are two facts.
    plain = np.flatnonzero(~layout.has(Flag.NUMBER | Flag.NAME)[items])
    vectors = catalog.vectors_of(items[plain])
    least = np.interp(_NEAR_REPEAT, (0, 0.5, 1), (ranking.scale.unrelated, ranking.scale.related, 1))
    is_alike = np.eye(len(items), dtype=bool)
    is_alike[np.ix_(plain, plain)] |= products(vectors, vectors) >= least
    return np.array(list(dict.fromkeys(items[np.where(is_alike, age, -1).argmax(axis=1)].tolist())), np.intp)


def _pointed_to(ranking: Ranking, item: int) -> list[int]:
    """The user's latest sentence in the sitting that has this one's first word; or for "it", their very latest."""
    catalog, layout = ranking.catalog, ranking.catalog.layout
    if not layout.has(Flag.BACK | Flag.DEFINITE)[item] or not catalog.items["terms"][item]:
        return []
    row = int(layout.message[item])
    earlier = [*reversed(range(layout.first_item[row], item))]
    for _ in range(_LOOKED_BACK):
        if layout.sitting[row := int(layout.previous[row])] == layout.sitting[layout.message[item]]:
            earlier += reversed(layout.items_of(row))
    earlier = [
        n for n in earlier if layout.is_sentence[n] and not layout.has(Flag.POLITE)[n] and ranking.score[n] > -np.inf
    ]
    noun = int(catalog.postings.terms.values[layout.first_term[item]])
    named = [other for other in earlier if noun in catalog.terms_of(range(other, other + 1))]
    return named[:1] or (earlier[:1] if layout.has(Flag.BACK)[item] and not _question_before(ranking, item) else [])


def _question_before(ranking: Ranking, item: int) -> Quote | None:
    """The assistant's question that a few words answer."""
    catalog, layout = ranking.catalog, ranking.catalog.layout
    row = layout.message[item]
    before = int(layout.previous[row])
    if layout.length[row] > _FRAGMENT_TERMS or before < 0 or catalog.messages["role"][before] != ASSISTANT:
        return None
    last = layout.first_item[before + 1] - 1
    if (
        not layout.has(Flag.QUESTION)[last]
        or np.isinf(ranking.score[last])
        or layout.sitting[before] != layout.sitting[row]
    ):
        return None
    return Quote(before, STATEMENT, is_question=True)


def _quote(ranking: Ranking, item: int, similarity: float) -> Quote:
    items = ranking.catalog.items
    span = int(items["start"][item]), int(items["end"][item])
    score, asked = float(ranking.score[item]), _question_before(ranking, item)
    return Quote(int(items["message"][item]), STATEMENT, span, similarity=similarity, score=score, partner=asked)
