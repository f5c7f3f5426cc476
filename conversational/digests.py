"""Numbers that stand for a text, and are the same in every process."""

from __future__ import annotations

import hashlib


def number_for(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def wording_of(role: str, text: str) -> int:
    return number_for(f"{role}:{text}")
