"""Commit records. A running turn's get ids that do not clash, and keep no text that was forgotten meanwhile."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from uuid import uuid4

from conversational.backends.base import Backend, atomic, changes_of
from conversational.errors import StorageError
from conversational.memory.cache import ScopeCache
from conversational.memory.scope import Scope, ScopeKey
from conversational.memory.turn_context import Seen, TurnContext
from conversational.messages import readable
from conversational.recall.window import FORK_MARK
from conversational.records import Record, Session

_REPLY_LEFT_OUT = "Something that this turn recalled was forgotten while it ran, so its reply was not stored."


def append(
    log: Backend,
    scopes: ScopeCache,
    user_id: str | None,
    records: Sequence[Record],
    context: TurnContext | None = None,
    *,
    trims: bool = False,
) -> list[Record]:
    """The records are one session's. `trims` says that `max_messages` is set."""
    session_id = records[0].session_id
    if context:
        # The scope that the turn's recall has loaded.
        key = ScopeKey.widest(session_id, user_id)
        with scopes.open(log, key if scopes.cached(key) else ScopeKey(session_id, None)) as scope:
            records = _with_distinct_ids(scope, context, records)
    first_of_each_id = {record.id: record for record in reversed(records)}
    records = [record for record in records if first_of_each_id.pop(record.id, None)]
    with atomic(log, user_id, session_id):
        if context:
            records = _without_forgotten(log, context, user_id, records, trims=trims)
        return log.append(session_id, user_id, records)


def _with_distinct_ids(scope: Scope, context: TurnContext, records: Sequence[Record]) -> list[Record]:
    """`add` skips an id that the session has. This gives another to each message that is new all the same."""
    held, branch = scope.by_id.get(context.session_id, {}), context.branch
    if held.keys().isdisjoint(record.id for record in records):
        return list(records)
    abandoned = scope.lineage.abandoned(context.session_id, branch)
    distinct: list[Record] = []
    for record in records:
        old = held.get(record.id)
        if old and branch and old.seq in abandoned:  # Replayed or edited on a fork. The original stays in the log.
            record = record._replace(id=f"{record.id}{FORK_MARK}{branch.key}")
        elif old and (old.role, old.text) != (record.role, record.text):  # The client has used the id again.
            record = record._replace(
                id=f"{record.id}{FORK_MARK}{hashlib.sha256(record.text.encode()).hexdigest()[:12]}"
            )
        is_new_question = bool(distinct) and distinct[0].role == "user" and distinct[0].id not in held
        if record.id in held and record.role == "assistant" and is_new_question:  # A cached or a constant reply.
            record = record._replace(id=str(uuid4()))
        distinct.append(record)
    return distinct


def _without_forgotten(
    log: Backend, context: TurnContext, user_id: str | None, records: Sequence[Record], *, trims: bool
) -> list[Record]:
    """A reply may repeat whatever its model was shown."""
    if context.shown is None:
        return list(records)
    if context.revision or context.shown.keys() - {context.session_id}:
        assert user_id is not None
        changed, is_all, _ = changes_of(log, user_id, context.revision)
    else:
        changed, is_all = log.sessions(session_id=context.session_id), True
    summaries = {summary.session_id: summary for summary in changed}
    if is_all and context.had_session and context.session_id not in summaries:
        raise StorageError("The session was forgotten while this turn ran, so the turn was not stored.")
    for name, seen in context.shown.items():
        if (is_all or name in summaries) and _has_lost_any(log, summaries.get(name), seen, trims):
            context.errors.append(_REPLY_LEFT_OUT)
            if asked := [record for record in records if record.role == "user"]:
                return asked
            raise StorageError(context.errors.pop())
    return list(records)


def _has_lost_any(log: Backend, summary: Session | None, seen: Seen, trims: bool) -> bool:
    if summary is None:
        return True
    if summary.edits == seen.edits:
        if (summary.messages, summary.last_seq) == (seen.messages, seen.last_seq):
            return False
        if summary.messages == seen.messages + len(log.read(summary.session_id, seen.last_seq)):
            return False
    now = {record.seq: hash(readable(record).text) for record in log.read(summary.session_id)}
    # What `max_messages` has trimmed off the session's start was not asked to be forgotten.
    oldest = min(now, default=0) if trims else 0
    return any(now.get(seq) != text for seq, text in seen.texts.items() if seq >= oldest)
