"""`recall(explain=...)`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from conversational.backends.store import Store
from conversational.calls import listed_text
from conversational.memory.keys import ScopeKey
from conversational.memory.policy import Policy
from conversational.memory.searching import Limits
from conversational.messages import readable
from conversational.records import Dropped, Recall

if TYPE_CHECKING:
    from conversational.memory.finding import Finding

# How two of the reasons begin.
NO_SUCH_MESSAGE, RECALLED = "no such message", "it is recalled"


def explanation(
    log: Store, policy: Policy, key: ScopeKey, wanted: str, result: Recall, limits: Limits, finding: Finding | None
) -> Dropped:
    """Why one message, named by its id or by some of its words, is or is not in the recall."""
    sessions = log.sessions(session_id=key.session_id, user_id=key.user_id)
    records = [readable(record) for summary in sessions for record in policy.unexpired(log.read(summary.session_id))]
    named = [record for record in records if record.id == wanted]
    named = named or [record for record in records if wanted.casefold() in listed_text(record).casefold()]
    if not named:
        whose = "user's" if key.user_id else "session's; pass user_id for the user's other sessions"
        return Dropped(wanted, f"{NO_SUCH_MESSAGE} is among this {whose}")
    record = max(named, key=lambda record: (record.at, record.seq))
    hits = [*result.relevant, *result.actions]
    hits += [hit.partner for hit in hits if hit.partner]
    reason = next((item.reason for item in result.dropped if item.id == record.id and "budget" in item.reason), None)
    if any(hit._seq == record.seq or (record.session_id, record.seq) in hit._sources for hit in hits):
        reason = f"{RECALLED}, as a hit"
    elif any(hit._seq == record.seq for hit in result.profile):
        reason = f"{RECALLED}, in the profile"
    elif record.seq in limits.window.seqs:
        reason = reason or "it is in the recent window"
    elif not limits.bounds.admits(record):
        reason = "its metadata does not match `where`"
    elif finding:
        reason = reason or finding.explain(record)
    return Dropped(record.id, reason or "it is outside the window, and was not searched for", listed_text(record)[:200])
