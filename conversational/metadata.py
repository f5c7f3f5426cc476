"""The metadata that is kept with a turn, and the `where` that filters by it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from conversational.errors import InvalidInputError
from conversational.inputs import as_id, storable

MAX_KEYS = 64
MAX_VALUE_CHARS = 4096
MAX_CHOICES = 10_000

Metadata = Mapping[str, str | int | float | bool]
# For each key, the values that match.
Where = Mapping[str, list[Any]]


def as_metadata(given: object) -> Metadata | None:
    return {key: _as_value(value, "metadata") for key, value in _items(given, "metadata")} or None


def as_where(given: object) -> Where | None:
    where = {}
    for key, value in _items(given, "where"):
        choices = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
        if len(choices) > MAX_CHOICES:
            raise InvalidInputError(f"A list in where has over {MAX_CHOICES:,} items. Shorten it.")
        where[key] = [_as_value(choice, "where") for choice in choices]
    return where or None


def matches(metadata: Metadata, where: Where | None) -> bool:
    return not where or all(key in metadata and _is_among(metadata[key], choices) for key, choices in where.items())


def narrowed_where(wrap: Where | None, call: Where | None) -> Where | None:
    for key, choices in (call or {}).items():
        if wrap and key in wrap and not all(_is_among(choice, wrap[key]) for choice in choices):
            raise InvalidInputError("memory_options cannot replace a key of the wrap's where. Use another key.")
    return {**(wrap or {}), **(call or {})}


def _is_among(value: object, choices: list[Any]) -> bool:
    """True is not 1 here."""
    return any(choice == value and isinstance(choice, bool) == isinstance(value, bool) for choice in choices)


def _items(given: object, name: str) -> list[tuple[str, object]]:
    if given is None:
        return []
    if not isinstance(given, Mapping) or len(given) > MAX_KEYS or not all(isinstance(key, str) for key in given):
        raise InvalidInputError(f"{name} must be a dict with at most {MAX_KEYS} keys, each a string.")
    return [(as_id(key, f"A key of {name}"), value) for key, value in given.items()]


def _as_value(value: object, name: str) -> str | int | float | bool:
    if isinstance(value, str) and len(value) <= MAX_VALUE_CHARS:
        return storable(str.__str__(value))
    if (isinstance(value, int) and abs(value) < 2**64) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InvalidInputError(
        f"Each value in {name} must be a number, a boolean, or a string of at most {MAX_VALUE_CHARS:,} characters, "
        f"not this {type(value).__name__}. Flatten it, or turn it into a string."
    )
