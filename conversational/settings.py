"""Options from a YAML file: this library's names, or AgentForge's."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from conversational.errors import InvalidInputError
from conversational.inputs import as_count, suggestion
from conversational.options import OPTION_NAMES, Options
from conversational.textfiles import open_text

MAX_FILE_CHARS = 1_000_000
MAX_DEPTH = 100

_AGENTFORGE = {
    "chat_memory_enabled": "enabled",
    "chat_history_max_results": "short_term_messages",
    "chat_history_max_retrieval": "long_term_messages",
}
_AGENTFORGE_DEFAULT = 20
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None}


def load_options(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read keyword options for `with_memory` from the top level of a YAML file, or from under its `cog:`."""
    file = Path(path).expanduser()
    with open_text(file) as stream:
        text = stream.read(MAX_FILE_CHARS + 1)
    try:
        return _options(_parse(text))
    except InvalidInputError as error:
        raise InvalidInputError(f"{file}: {error}") from None


def _parse(text: str) -> Any:
    import yaml

    if len(text) > MAX_FILE_CHARS:
        raise InvalidInputError(f"It is over {MAX_FILE_CHARS:,} characters. Is it the settings file?")
    text = text.replace("\xa0", " ").expandtabs(2).rstrip("\x1a")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InvalidInputError(f"It is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        # Nodes rather than objects: they keep repeated keys and line numbers, and nothing is constructed.
        return yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InvalidInputError(f"{f'Line {mark.line + 1}' if mark else 'It'} is not valid YAML. Correct it.") from None


def _pairs(node: Any) -> list[tuple[str, Any]]:
    if node is None or node.value == "":
        return []
    if node.id != "mapping":
        raise InvalidInputError(f"Line {node.start_mark.line + 1} should be `name: value`.")
    pairs = []
    for key, value in node.value:
        if key.id == "scalar":
            pairs.append((key.value.strip().lower().replace("-", "_").replace(" ", "_"), value))
    return pairs


def _options(root: Any) -> dict[str, Any]:
    top = _pairs(root)
    known = (*OPTION_NAMES, *_AGENTFORGE)
    given = [pair for pair in top if pair[0] != "cog"]
    for cog in (node for key, node in top if key == "cog"):
        # A cog has many other keys. Only a near miss of a memory setting is taken for a mistake.
        given += [(key, node) for key, node in _pairs(cog) if key in known or _is_near_miss(key)]
    options: dict[str, Any] = {}
    for key, node in given:
        try:
            if key not in known:
                raise InvalidInputError(f"There is no option {key[:80]!r}. {suggestion(key, known)}")
            name = _AGENTFORGE.get(key, key)
            if name in options:
                raise InvalidInputError(f"{name} is set twice. Keep one.")
            options[name] = _value(key, node)
            Options.parse({name: options[name]})
        except InvalidInputError as error:
            raise InvalidInputError(f"line {node.start_mark.line + 1}: {error}") from None
    if any(key == "cog" or key in _AGENTFORGE for key, _ in top):
        options = {"short_term_messages": _AGENTFORGE_DEFAULT, "long_term_messages": _AGENTFORGE_DEFAULT} | options
    return options


def _is_near_miss(key: str) -> bool:
    import difflib

    return bool(
        difflib.get_close_matches(key, [name for name in (*OPTION_NAMES, *_AGENTFORGE) if len(name) > 12], 1, 0.9)
    )


def _scalar(key: str, node: Any) -> Any:
    if node.id != "scalar":
        raise InvalidInputError(f"{key} takes a single value.")
    return node


def _typed(key: str, node: Any) -> Any:
    """A value of `metadata` or `where`. In quotes it is a string, whatever it looks like."""
    if node.id == "sequence" and key == "where":
        return [_typed("A list in where", item) for item in node.value]
    text = _scalar(key, node).value
    if not node.style and re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?", text, re.IGNORECASE):
        return json.loads(text.lower())
    return text


def _value(key: str, node: Any) -> Any:
    if key in ("trusted_callers", "shared", "remember_tools") and node.id == "sequence":
        return [_scalar(key, item).value for item in node.value]
    if key == "trusted_callers" and node.id == "scalar":
        return [node.value]
    if key == "remember_tools" and node.id == "mapping":
        return {_scalar(key, name).value: _value("A tool", value) for name, value in node.value}
    if key == "shared" and node.id == "scalar" and node.value.lower() not in ("~", "null", ""):
        return [node.value]
    if key in ("metadata", "where") and node.id == "mapping":
        return {_scalar(key, name).value: _typed(key, value) for name, value in node.value}
    node = _scalar(key, node)
    text = node.value.strip()
    if key == "placement":
        return text.lower()
    if key.endswith("_key") and text.lower() not in ("~", "null"):
        return text
    if key == "timezone" and text.lower() not in ("~", "null", "none", ""):
        return text
    value: Any = None if text == "~" else _WORDS.get(text.lower(), text)
    if value == "":
        raise InvalidInputError(f"{key} has no value. Give one, or remove the line.")
    if isinstance(value, str):
        try:
            number = float(value)
            value = int(number) if number.is_integer() else number
        except ValueError:
            pass
    if key == "chat_history_max_results":
        return as_count(value, key) or None
    return as_count(value, key) if key == "chat_history_max_retrieval" else value
