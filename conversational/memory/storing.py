"""Commit records. A running turn's get ids that do not clash, and keep no text that was forgotten meanwhile."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from uuid import uuid4

from conversational.backends.store import Store
from conversational.digests import wording_of
from conversational.errors import StorageError
from conversational.memory.ledger import Ledger, Loss, id_in_thread
from conversational.memory.receipts import STORE, RecallReceipt, StoreReceipt, StoreRequest
from conversational.messages import annotated, annotations_of, readable
from conversational.recall.branches import Branch, Lineage
from conversational.recall.window import FORK_MARK
from conversational.records import ACTION, Record

REPLY_LEFT_OUT = "Something that this turn recalled was forgotten while it ran, so its reply was not stored."
TURN_LEFT_OUT = "The session, or the question, was forgotten while this turn ran, so the turn was not stored."


def append(log: Store, user_id: str | None, records: Sequence[Record]) -> list[Record]:
    """The records are one session's."""
    first_of_each_id = {record.id: record for record in reversed(records)}
    records = [record for record in records if first_of_each_id.pop(record.id, None)]
    with log.transaction(user_id, records[0].session_id):
        return log.append(records[0].session_id, user_id, records)


def append_turn(log: Store, user_id: str | None, records: Sequence[Record], request: StoreRequest) -> list[Record]:
    session_id = records[0].session_id
    records = _with_aliases(_with_distinct_ids(log, request.branch, records), request.thread_ids)
    is_mid_turn = all(record.role == ACTION for record in records)
    with log.transaction(user_id, session_id, durable=not is_mid_turn):
        loss = loss_of(log, request, session_id)
        if loss is Loss.TURN:
            raise StorageError(TURN_LEFT_OUT)
        if loss is Loss.CONTEXT and not (records := [record for record in records if record.role == "user"]):
            raise StorageError(REPLY_LEFT_OUT)
        stored = append(log, user_id, records)
    STORE.give(StoreReceipt(session_id, user_id, has_left_out_reply=loss is Loss.CONTEXT))
    return stored


def loss_of(log: Store, request: StoreRequest, session_id: str) -> Loss:
    """What has been erased since a turn of this session began. A reply may repeat whatever its model was shown."""
    losses = {_loss_of_recall(receipt, session_id) for receipt in request.recalled if receipt.log is log}
    if request.sight:
        losses.add(request.sight.loss(Ledger(log)))
    return max(losses, key=lambda loss: loss.value, default=Loss.NOTHING)


def _with_distinct_ids(log: Store, branch: Branch | None, records: Sequence[Record]) -> list[Record]:
    """`add` skips an id that the session has. This gives another to each message that is new all the same."""
    session_id = records[0].session_id
    held = {record.id: readable(record) for record in log.find(session_id, [record.id for record in records])}
    if not held:
        return list(records)
    since = log.read(session_id, min(record.seq for record in held.values()) - 1) if branch else []
    abandoned = Lineage(since).abandoned(session_id, branch)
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
    log, then, unexpired = receipt.log, receipt.session, receipt.policy.oldest()
    has_expired = then and then.messages and then.updated_at.timestamp() < unexpired
    if then and not has_expired and receipt.session_id == session_id and not log.summary(session_id):
        return Loss.TURN
    if receipt.erasures is not None:  # Another turn may have made the session anew since it went with its pins.
        since = Ledger(log).histories([receipt.session_id])[receipt.session_id].since(receipt.erasures)
        if since and since.is_whole:
            return Loss.CONTEXT
    places: dict[str, list[int]] = {}
    for name, seq in receipt.shown:
        places.setdefault(name, []).append(seq)
    now = {record.seq: wording_of(record.role, readable(record).text) for record in log.fetch(places)} if places else {}
    for (name, seq), shown in receipt.shown.items():
        if now.get(seq) != shown.wording and shown.at >= unexpired:
            # What `max_messages` has trimmed off a session's start was not asked to be forgotten.
            oldest = log.ends(name, 1, latest=False) if receipt.policy.max_messages else []
            if not oldest or seq >= oldest[0].seq:
                return Loss.CONTEXT
    return Loss.NOTHING
