"""Forget by words, for those who have no ids: a model's tool, an MCP client and the terminal's chat."""

from __future__ import annotations

import re
import sys
from typing import Any

from conversational.errors import InvalidInputError
from conversational.memory.memory import Memory, SimpleMemory
from conversational.records import Hit

_MAX_FORGOTTEN = 20
_LEAST_CHARS = 2
# With no message that has the words, the nearest in meaning is erased only if it is this similar.
_SURELY_MEANT = 0.6


def forget_mentions(memory: Memory, words: str, *, or_meaning: bool = False, **scope: Any) -> list[Hit]:
    """Erase the turns that mention the words, and return their messages. `scope` is as for `browse`.

    With `or_meaning`, the nearest message serves if none has the words.
    """
    wanted = " ".join(words.casefold().split())
    if len(wanted) < _LEAST_CHARS:
        raise InvalidInputError(f"give at least {_LEAST_CHARS} characters of what is to be forgotten.")
    messages = memory.browse(**scope, limit=sys.maxsize)
    mention = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?:s|es)?(?![a-z0-9])")
    found = [hit for hit in messages if mention.search(" ".join(hit.excerpt.casefold().split()))]
    if or_meaning and not found and not isinstance(memory, SimpleMemory):
        found = memory.search(words, **scope, limit=1, min_similarity=_SURELY_MEANT)
    # A reply often repeats its question in other words, so turns go whole.
    turns = {(hit.session_id, hit.turn_id) for hit in found}
    going = [hit for hit in messages if (hit.session_id, hit.turn_id) in turns]
    if len(going) > _MAX_FORGOTTEN:
        going = found
    if len(going) > _MAX_FORGOTTEN:
        raise InvalidInputError(f"{len(going)} messages match, and at most {_MAX_FORGOTTEN} can be. Be more specific.")
    for hit in going:
        memory.forget(session_id=hit.session_id, message_id=hit.message.id or "")
    return going
