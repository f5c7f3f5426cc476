"""Whose turn it is: the session and the user, from the input, the config, the login and the thread."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from conversational.backends import Backend
from conversational.errors import InvalidInputError, SessionOwnerError
from conversational.graph.state import fields_of
from conversational.inputs import optional_id

logger = logging.getLogger("conversational")

# LangGraph's server sets these from the login. A request cannot, as it can set `user_id`.
_LOGIN_KEY, _CALLER_KEY = "langgraph_auth_user_id", "langgraph_auth_user"


@dataclass(frozen=True)
class Ids:
    """A session and its user. `session_id` is empty if none is known."""

    session_id: str
    user_id: str | None


def resolve_ids(
    state: Any,
    configurable: Mapping[str, Any],
    trusted_callers: Collection[str],
    *,
    thread: Ids | None,
    resuming: bool,
    outer: Ids | None,
    context: Any,
) -> Ids:
    """`thread` has the ids that a checkpointed thread is bound to, and `outer` those of an enclosing wrapper's turn."""
    state = fields_of(state)
    session = _one_of("session_id", state.get("session_id"), configurable.get("session_id"))
    user = _user(state, configurable, trusted_callers)
    if thread:
        if user is None and resuming:
            user = thread.user_id
        if thread.session_id and session not in (None, thread.session_id):
            raise InvalidInputError("This thread belongs to another session_id. Use a new thread_id for a new session.")
        if thread.user_id not in (None, user) and thread.user_id == configurable.get(_LOGIN_KEY):
            raise SessionOwnerError(
                "This thread belongs to a caller that is now trusted to name users, and so is no user itself. "
                "Use a new thread_id and session_id. docs/production.md says how to hand its history to its real user."
            )
        Backend.check_owner(thread.user_id, user)
        session = thread.session_id or session
    if outer and not (thread and thread.session_id) and session in (None, outer.session_id):
        session, user = outer.session_id, user or outer.user_id
    if user is None and fields_of(context).get("user_id"):
        _warn_of_context()
    return Ids(session or optional_id(configurable.get("thread_id"), "thread_id") or "", user)


def _user(state: Mapping[str, Any], configurable: Mapping[str, Any], trusted_callers: Collection[str]) -> str | None:
    # The server gives "" for both when nobody is signed in.
    login, configured = (
        None if configurable.get(key) == "" else optional_id(configurable.get(key), "user_id")
        for key in (_LOGIN_KEY, "user_id")
    )
    in_state = optional_id(state.get("user_id"), "user_id")
    if login is None:
        return _one_of("user_id", in_state, configured)
    # The server fills `user_id` in from the login when the request has none.
    named = [None if user == login else user for user in (in_state, configured)]
    if login in trusted_callers or _owns_api_key(configurable.get(_CALLER_KEY)):
        return _one_of("user_id", *named)
    if any(named):
        raise SessionOwnerError(
            "A signed-in caller named another user_id. If the caller is your own backend, which acts for many users, "
            "list its identity in trusted_callers. Leave user_id out only if each user signs in."
        )
    return login


def _owns_api_key(caller: Any) -> bool:
    """Such a caller is a `StudioUser`. Once the server has queued the run, it may be a dict, or a proxy for one."""
    kind = caller.get("kind") if isinstance(caller, Mapping) else getattr(caller, "kind", None)
    return kind == "StudioUser" or any(base.__name__ == "StudioUser" for base in type(caller).__mro__)


def _one_of(name: str, in_state: object, in_config: object) -> str | None:
    first, second = optional_id(in_state, name), optional_id(in_config, name)
    if first and second and first != second:
        raise InvalidInputError(f"The input and the config give different values of {name}. Pass it in one place.")
    return first or second


@functools.cache
def _warn_of_context() -> None:
    logger.warning(
        "The user_id in context= is not read, so this session has no owner, and forget(user_id=...) will miss it. "
        "Pass user_id in the input, or in config={'configurable': {'user_id': ...}}."
    )
