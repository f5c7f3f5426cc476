"""A session log of Claude Code: a line for each event. Each tool call that has a result becomes an action."""

from __future__ import annotations

import re
from collections.abc import Iterator

from conversational.calls import action_text, result_digest
from conversational.messages import Action
from conversational.transcripts.fields import Fields, Warn, kind_of, lowered, objects_in, text_in

_MESSAGE_TYPES = ("user", "human", "assistant", "ai", "system", "tool")
# The program writes these lines, and these parts of a line, under the user's role.
_NOT_SAID = ("ismeta", "iscompactsummary", "isapierrormessage", "issidechain")
_OWN_OUTPUT = re.compile(r"\s*(?:<(?:command|local-command|bash|task)-[a-z]+>|\[Request interrupted by user)")
_ADDED = re.compile(r"<(system-reminder|ide_[a-z_]+)>.*?(?:</\1>|\Z)", re.DOTALL)
_REJECTED = "The user doesn't want to"


def fits(fields: Fields) -> bool:
    if "type" not in fields or not fields.keys().isdisjoint(("role", "messages")):
        return False
    if kind_of(fields) in _MESSAGE_TYPES:
        return "sessionid" in fields and ("parentuuid" in fields or isinstance(fields.get("message"), dict))
    return not fields.keys().isdisjoint(("sessionid", "leafuuid", "snapshot"))


def read(lines: list[Fields], warn: Warn) -> Iterator[Fields]:
    """Of a subagent, and of a branch that the user has gone back on, only the calls are kept: they did happen."""
    abandoned, calls = _abandoned(lines), dict[str, Fields]()
    for line in lines:
        if kind_of(line) not in ("user", "assistant"):
            continue
        shared = {"at": line.get("timestamp"), "session_id": line["sessionid"]}
        if (text := _speech(line)) and line.get("uuid") not in abandoned:
            yield {"role": kind_of(line), "content": text, "id": line.get("uuid"), **shared}
        for block in objects_in(lowered(line["message"]).get("content")):
            if kind_of(block) == "tool_use":
                calls[block["id"]] = block
            elif kind_of(block) == "tool_result" and (call := calls.pop(block["tool_use_id"], None)):
                result, has_failed = _ADDED.sub("", text_in(block.get("content"))), bool(block.get("is_error"))
                if has_failed and result.startswith(_REJECTED):
                    warn("a tool call that the user rejected")
                else:
                    yield {"action": _action(call, result, has_failed), **shared}


def _speech(line: Fields) -> str:
    message = lowered(line["message"])
    if any(line.get(mark) for mark in _NOT_SAID) or message.get("model") == "<synthetic>":
        return ""
    text = text_in(message.get("content"))
    if kind_of(line) == "assistant":
        return text
    return "" if _OWN_OUTPUT.match(text) else _ADDED.sub("", text).strip()


def _abandoned(lines: list[Fields]) -> set[str]:
    """The ids of the prompts that a later one has taken the place of, and of all that followed them."""
    prompts = [line for line in lines if kind_of(line) == "user" and line.get("parentuuid") and _speech(line)]
    latest = {line["parentuuid"]: line["uuid"] for line in prompts}
    abandoned = {line["uuid"] for line in prompts} - set(latest.values())
    for line in lines:
        if line.get("parentuuid") in abandoned and line.get("uuid"):
            abandoned.add(line["uuid"])
    return abandoned


def _action(call: Fields, result: str, has_failed: bool) -> Action:
    return Action(
        content=action_text(call["name"], call.get("input") or {}, result),
        id=call["id"],
        name=call["name"],
        status="error" if has_failed else None,
        digest=result_digest(call["id"], result),
    )
