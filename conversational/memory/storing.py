"""Commit records. A running turn's get ids that do not clash, and keep no text that was forgotten meanwhile."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from uuid import uuid4

from conversational.backends.base import Backend, atomic, changes_of
from conversational.errors import StorageError
from conversational.memory.cache import ScopeCache
from conversational.memory.ledger import Ledger, Loss, id_in_thread
from conversational.memory.receipts import STORE, RecallReceipt, Seen, StoreReceipt, StoreRequest
from conversational.memory.scope import Scope
from conversational.messages import annotated, annotations_of, readable
from conversational.recall.branches import Branch
from conversational.recall.window import FORK_MARK
from conversational.records import Record, Session

REPLY_LEFT_OUT = "Something that this turn recalled was forgotten while it ran, so its reply was not stored."
TURN_LEFT_OUT = "The session, or the question, was forgotten while this turn ran, so the turn was not stored."


def append(log: Backend, user_id: str | None, records: Sequence[Record]) -> list[Record]:
    """The records are one session's."""
    first_of_each_id = {record.id: record for record in reversed(records)}
    records = [record for record in records if first_of_each_id.pop(record.id, None)]
    with atomic(log, user_id, records[0].session_id):
        return log.append(records[0].session_id, user_id, records)


def append_turn(
    log: Backend, scopes: ScopeCache, user_id: str | None, records: Sequence[Record], request: StoreRequest
) -> list[Record]:
    session_id = records[0].session_id
    with scopes.open_session(log, session_id, user_id) as scope:
        records = _with_aliases(_with_distinct_ids(scope, request.branch, records), request.thread_ids)
    with atomic(log, user_id, session_id):
        loss = loss_of(log, request, session_id)
        if loss is Loss.TURN:
            raise StorageError(TURN_LEFT_OUT)
        if loss is Loss.CONTEXT and not (records := [record for record in records if record.role == "user"]):
            raise StorageError(REPLY_LEFT_OUT)
        stored = append(log, user_id, records)
    STORE.give(StoreReceipt(session_id, user_id, has_left_out_reply=loss is Loss.CONTEXT))
    return stored


def loss_of(log: Backend, request: StoreRequest, session_id: str) -> Loss:
    """What has been erased since a turn of this session began. A reply may repeat whatever its model was shown."""
    losses = {_loss_of_recall(receipt, session_id) for receipt in request.recalled if receipt.log is log}
    if request.sight:
        losses.add(request.sight.loss(Ledger(log)))
    return max(losses, key=lambda loss: loss.value, default=Loss.NOTHING)


def _with_distinct_ids(scope: Scope, branch: Branch | None, records: Sequence[Record]) -> list[Record]:
    """`add` skips an id that the session has. This gives another to each message that is new all the same."""
    session_id = records[0].session_id
    held = scope.by_id.get(session_id, {})
    if held.keys().isdisjoint(record.id for record in records):
        return list(records)
    abandoned = scope.lineage.abandoned(session_id, branch)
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


def _with_aliases(records: Sequence[Record], thread_ids: Sequence[str]) -> list[Record]:
    """If an overridden `add` has added or dropped messages, each that the thread does not know stands for the first."""
    if len(thread_ids) != len(records):
        first = next(filter(None, thread_ids), "")
        thread_ids = ["" if id_in_thread(record) in thread_ids else first for record in records]
    aliased = []
    for record, alias in zip(records, thread_ids, strict=True):
        if alias and alias != id_in_thread(record):
            record = annotated(record, annotations_of(record)._replace(alias=alias))
        aliased.append(record)
    return aliased


def _loss_of_recall(receipt: RecallReceipt, session_id: str) -> Loss:
    log = receipt.log
    if receipt.revision or receipt.shown.keys() - {receipt.session_id}:
        assert receipt.user_id is not None
        changed, is_all, _ = changes_of(log, receipt.user_id, receipt.revision)
    else:
        changed, is_all = log.sessions(session_id=receipt.session_id), True
    summaries = {summary.session_id: summary for summary in changed}
    if is_all and receipt.had_session and receipt.session_id == session_id and session_id not in summaries:
        return Loss.TURN
    for name, seen in receipt.shown.items():
        if (is_all or name in summaries) and _has_lost_any(log, summaries.get(name), seen, receipt.is_trimmed):
            return Loss.CONTEXT
    return Loss.NOTHING


def _has_lost_any(log: Backend, summary: Session | None, seen: Seen, is_trimmed: bool) -> bool:
    if summary is None:
        return True
    if summary.edits == seen.edits:
        if (summary.messages, summary.last_seq) == (seen.messages, seen.last_seq):
            return False
        if summary.messages == seen.messages + len(log.read(summary.session_id, seen.last_seq)):
            return False
    now = {record.seq: hash(readable(record).text) for record in log.read(summary.session_id)}
    # What `max_messages` has trimmed off the session's start was not asked to be forgotten.
    oldest = min(now, default=0) if is_trimmed else 0
    return any(now.get(seq) != text for seq, text in seen.texts.items() if seq >= oldest)
