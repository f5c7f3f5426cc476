"""What one ranking gives: hits, a profile, or the reason for one message's fate. Only here is text fetched."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from conversational.memory.masks import Masks
from conversational.memory.notes.profile import NotesInView
from conversational.memory.receipts import Shown
from conversational.memory.scope import Scope
from conversational.memory.searching import Limits, Request
from conversational.recall import episodes
from conversational.recall.actions import Actions
from conversational.recall.budget import NotesOnOffer, Retrieved
from conversational.recall.hits import Choice, HitChooser, too_low
from conversational.recall.items import USER
from conversational.recall.profile import choose_profile
from conversational.recall.quotes import NEXT_TO_A_MATCH, Quote, Quoter, rows_of
from conversational.recall.rank import Asked, Ranking
from conversational.recall.secrets import Masker
from conversational.records import FROM_THAT_TIME, LAST_SESSION, Dropped, Hit, Hits, Record

_LAST_SESSION_MESSAGES, _SPREAD = 6, 16
_TERMS_OF_A_SUBJECT, _MAY_RESUME, _RESUMES = 4, 0.1, 0.75
_USERS_TOKENS, _REPLYS_TOKENS = 110, 45


@dataclass(frozen=True)
class Finding:
    """It is of use only while its scope is locked."""

    scope: Scope
    request: Request
    limits: Limits
    masks: Masks
    ranking: Ranking
    asked: Asked | None

    def for_search(self) -> list[Hit]:
        choice, any_will_do = self._choose(), not self.request.min_similarity
        repeats = [quote for quote in choice.repeats if quote.reason != NEXT_TO_A_MATCH or any_will_do]
        quotes = [*choice.hits, *repeats][: self.request.limit]
        return Hits(self._quoter(self.scope.records(set(rows_of(quotes)))).hits(quotes, are_matches=True))

    def for_sharing(self) -> list[Hit]:
        """Only what bears on the query. What a team said last, or last week, is not what the user asks about.

        A team's credentials stay masked, whoever asks.
        """
        quotes = self._chooser.related(self.request.limit, self.request.min_similarity).hits if self._wants_hits else []
        return self._quoter(self.scope.records(set(rows_of(quotes)))).hits(quotes)

    def for_turn(self) -> Retrieved:
        choice = self._choose() if self._wants_hits else Choice([], [], [])
        choice = replace(choice, hits=[hit for hit in choice.hits if self._chooser.is_worth_its_room(hit)])
        actions, latest = self._actions, list[Quote]()
        if self.ranking.catalog.layout.has_actions:
            latest = actions.latest(self.limits.supplied.session_id, only_kept=not self.request.wants_actions)
        tokens = self.request.profile_tokens
        groups, episode = list[list[Quote]](), list[Quote]()
        if tokens:
            groups = choose_profile(self.ranking, tokens, choice.hits, actions)
            episode = self._episode()
        left_out = [quote.row for quote in (*choice.repeats, *choice.misses)]
        records = self.scope.records({*rows_of(chain(choice.hits, latest, episode, *groups)), *left_out})

        reasons = [(quote, "adds nothing new") for quote in choice.repeats]
        reasons += [(quote, too_low(quote.similarity)) for quote in choice.misses]
        dropped = [Dropped(r.id, reason, r.text[:200]) for quote, reason in reasons if (r := records.get(quote.row))]
        quoter = self._quoter(records)
        hits, statements = quoter.hits(choice.hits, are_matches=True), map(quoter.hits, groups)
        as_hit = {hit._seq: hit for hit in hits}  # Which may show a credential that was asked for.
        latest_hits = [as_hit.get(hit._seq, hit) for hit in quoter.hits(latest)]
        retrieved = Retrieved(hits, dropped, statements, quoter.hits(episode), actions=latest_hits)
        retrieved.notes = self._notes(episode) if tokens else None
        return retrieved

    def sources(self, hits: Iterable[Hit]) -> dict[tuple[str, int], Shown]:
        """By their places, the messages that these hits quote, or that their notes were made from."""
        catalog, seqs = self.ranking.catalog, set[int]()
        for hit in hits:
            seqs.update([hit._seq, hit.partner._seq if hit.partner else 0], (seq for _, seq in hit._sources))
        rows = catalog.rows_of(seqs)
        shown = map(Shown, catalog.messages["wording"][rows].tolist(), catalog.messages["at"][rows].tolist())
        return dict(zip(map(catalog.place_of, rows.tolist()), shown, strict=True))

    def explain(self, record: Record) -> str | None:
        """Why a message is not a hit, if the ranking or a filter is the cause."""
        for row in self.ranking.catalog.rows_of([record.seq]).tolist():
            if self.masks.excluded[row]:
                return "it is on a branch that its thread has abandoned"
            if self.request.limit:
                return self._chooser.explain(row, self.request.limit, self.request.min_similarity)
        return None

    @functools.cached_property
    def _chooser(self) -> HitChooser:
        return HitChooser(self.ranking, self.masks.hidden, self.masks.in_view, self._actions)

    @functools.cached_property
    def _actions(self) -> Actions:
        return Actions(self.ranking, self.masks.hidden, has_room=self.request.profile_tokens > 0)

    @property
    def _wants_hits(self) -> bool:
        return bool(self.request.limit and self.ranking.query.text) and not self.ranking.query.is_only_polite

    @property
    def _resumes(self) -> bool:
        """In mid-sitting, a bare "continue" is about the last reply."""
        query = self.ranking.query
        return query.intent.resume > _RESUMES and not (self.limits.window.is_in_mid_sitting and len(query.words) <= 3)

    def _choose(self) -> Choice:
        return self._chooser.choose(self.request.limit, self.request.min_similarity, resumes=self._resumes)

    def _quoter(self, records: Mapping[int, Record]) -> Quoter:
        return Quoter(records, self.ranking.query.clock, Masker(self.ranking.catalog, self.ranking.query))

    def _episode(self) -> list[Quote]:
        """More of the time that is asked about; or for a new session, the end of the last one."""
        ranking, hidden, catalog = self.ranking, self.masks.hidden, self.ranking.catalog
        rows, reason = [], FROM_THAT_TIME
        if episodes.asks_about_a_time(ranking):
            rows = episodes.spread(ranking, hidden, _SPREAD)
        if not rows and self.limits.window.is_new_session:
            # A query with a subject of its own is less likely to carry on, so the last turn will do.
            has_subject = len(ranking.query.terms) >= _TERMS_OF_A_SUBJECT and ranking.query.intent.resume < _MAY_RESUME
            rows = episodes.end_of_last_sitting(ranking, hidden, 2 if has_subject else _LAST_SESSION_MESSAGES)
            rows = [row for row in rows if catalog.place_of(row)[0] != self.limits.supplied.session_id]
            reason = LAST_SESSION
        roles = catalog.messages["role"]
        return [Quote(row, reason, max_tokens=_USERS_TOKENS if roles[row] == USER else _REPLYS_TOKENS) for row in rows]

    def _notes(self, episode: Sequence[Quote]) -> NotesOnOffer | None:
        if not (notes := NotesInView.of(self.scope, self.masks.excluded, self.ranking, self.asked)):
            return None
        catalog, rows = self.ranking.catalog, [quote.row for quote in episode]
        if episode and episode[0].reason == FROM_THAT_TIME:
            summaries = notes.summaries(rows)
        elif self._resumes:
            summaries = notes.summaries(episodes.where_it_stopped(self.ranking, self.masks.hidden, 4))
        else:
            summaries = notes.related_summaries()
        if self.request.wants_summary:
            is_trimmed = catalog.in_session(self.limits.supplied.session_id)
            is_trimmed[catalog.rows_of(self.limits.window.seqs)] = False
            summaries += notes.summaries(is_trimmed.nonzero()[0].tolist())
        return NotesOnOffer(notes.standing_for, notes.urgent, summaries, notes.facts(self.request.profile_tokens))
