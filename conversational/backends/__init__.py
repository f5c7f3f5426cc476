"""The log: the only truth about what was said."""

from __future__ import annotations

import os
import re

from conversational.backends.base import Backend as Backend
from conversational.backends.base import VectorStorage as VectorStorage
from conversational.backends.in_process import InProcessBackend
from conversational.backends.sqlite import SQLiteBackend
from conversational.errors import InvalidInputError

Location = str | os.PathLike[str] | Backend | None

_CHOICES = "Pass a file path, a postgresql:// URL, a Backend instance, or None for an in-process memory."


def open_backend(location: Location, *, create: bool = True) -> Backend:
    if location is None:
        return InProcessBackend()
    if isinstance(location, Backend):
        return location
    if not isinstance(location, str | os.PathLike):
        raise InvalidInputError(f"A {type(location).__name__} is not a location. {_CHOICES}")
    name = os.fspath(location)
    if name.strip() in ("", ":memory:") or "\0" in name:
        raise InvalidInputError(f"{name!r} is not a location. {_CHOICES}")
    scheme = scheme_of(name)
    if scheme is None:
        return SQLiteBackend(name, create=create)
    if scheme.partition("+")[0] not in ("postgres", "postgresql"):
        raise InvalidInputError(f"{scheme}:// locations are not supported. {_CHOICES}")
    try:
        from conversational.backends.postgres import PostgresBackend
    except ImportError as error:
        raise InvalidInputError(
            "PostgreSQL needs the 'postgres' extra. In the project's folder, run: pip install '.[postgres]'"
        ) from error
    return PostgresBackend("postgresql" + name.lstrip()[len(scheme) :], create=create)


def scheme_of(location: str) -> str | None:
    found = re.match(r"\s*([A-Za-z][A-Za-z0-9+]+)://", location)
    return found[1].lower() if found else None
