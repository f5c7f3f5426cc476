"""Let a call in, for every front end: first who is calling, and only then the options that the caller may set."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from conversational.backends import Backend
from conversational.errors import SessionIdRequiredError, SessionOwnerError, StorageError
from conversational.graph.guard import anchored_links
from conversational.graph.ids import Ids, resolve_ids
from conversational.graph.start import Thread
from conversational.graph.turn_messages import Keyed, open_question
from conversational.memory.ledger import digest
from conversational.memory.memory import Memory
from conversational.options import Options


class Admission(NamedTuple):
    """Whose turn it is, and its options. With memory off and no thread, the session's id may be empty."""

    ids: Ids
    options: Options


def admit(
    memory: Memory,
    wrap: Options,
    thread: Thread,
    state: Any,
    configurable: Mapping[str, Any],
    *,
    incoming: Keyed | None,
    outer: Ids | None = None,
    context: Any = None,
) -> Admission:
    """Raises if the call is refused. `incoming` are its messages, or None if it resumes the thread's last turn."""
    marker = thread.marker
    ids = resolve_ids(
        state, configurable, wrap.trusted_callers,
        thread=marker.owner if marker else None, resuming=incoming is None, outer=outer, context=context,
    )  # fmt: skip
    wrap.check_user(ids.user_id)
    if not thread.keeps_marker:
        _check_links(memory, thread, ids)

    if thread.messages and thread.id and thread.keeps_marker and not marker and memory._backend:
        with suppress(StorageError):  # A thread that the bare agent began is taken for the session of the same id.
            Backend.check_owner(memory._backend.owner_of(thread.id), ids.user_id)

    options = wrap.narrowed(thread.options if _goes_on(thread, incoming) else None)
    options = options.narrowed(configurable.get("memory_options"))
    if options.enabled and not ids.session_id:
        raise SessionIdRequiredError(
            "This call has no session_id. Add 'session_id' to the input, next to the messages, "
            "or pass config={'configurable': {'session_id': ...}}."
        )
    if not options.enabled and thread.messages and memory._backend:
        with suppress(StorageError):  # With memory on, `recall` makes this check, and reports such a failure.
            Backend.check_owner(memory._backend.owner_of(ids.session_id), ids.user_id)
    return Admission(ids, options)


def _goes_on(thread: Thread, incoming: Keyed | None) -> bool:
    """Whether the call is part of the thread's last turn: a resume, or such input as a tool's result."""
    return incoming is None or (not thread.finished and not open_question(incoming))


def _check_links(memory: Memory, thread: Thread, ids: Ids) -> None:
    """Where no marker names a thread's owner, the memory's links do."""
    if not (memory._ledger and thread.id and thread.messages):
        return
    with suppress(StorageError):  # The turn reads the ledger again, and reports such a failure.
        if any(link.user not in ("", digest(ids.user_id)) for link in anchored_links(memory._ledger, thread)):
            raise SessionOwnerError(
                "This thread belongs to a user, and another user_id or none was given. Pass its owner's user_id on "
                "every turn, or use a new thread_id."
            )
