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
_KEYWORDS = re.compile(
    r"\s*(?:host|hostaddr|port|dbname|user|password|service|sslmode)\s*=[^;]*\s\w+\s*=|\s*(?:dbname|service)\s*="
)
_ADDRESS = re.compile(r"(?:^|[\s;])(?:password|pwd)\s*=|\w://|^[\w.-]{2,}:[^/\\]*@|^\s*postgres(?:ql)?:", re.IGNORECASE)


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
    is_keywords = scheme is None and isinstance(location, str) and _KEYWORDS.match(name) is not None
    if scheme is None and (is_keywords or _ADDRESS.search(name)):
        # As a path, it would put a password in a file's name, and in every error.
        if os.path.exists(name):
            raise InvalidInputError(
                "The location is a connection string, and a SQLite memory has that for its name. "
                "Rename that file, and open it by its new name, or export it and import it into PostgreSQL."
            )
        if not is_keywords:
            raise InvalidInputError(f"The location looks like a server's address, in a form not known here. {_CHOICES}")
    elif scheme is None:
        return SQLiteBackend(name, create=create)
    elif scheme.partition("+")[0] not in ("postgres", "postgresql"):
        raise InvalidInputError(f"{scheme}:// locations are not supported. {_CHOICES}")
    try:
        from conversational.backends.postgres import PostgresBackend
    except ImportError as error:
        raise InvalidInputError(
            "PostgreSQL needs the 'postgres' extra. In the project's folder, run: pip install '.[postgres]'"
        ) from error
    return PostgresBackend("postgresql" + name.lstrip()[len(scheme) :] if scheme else name, create=create)


def scheme_of(location: str) -> str | None:
    found = re.match(r"\s*([A-Za-z][A-Za-z0-9+]+)://", location)
    return found[1].lower() if found else None
