"""Count tokens with tiktoken, or estimate them a little on the high side until its vocabulary is there."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import re
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from conversational.inputs import offline
from conversational.recall.terms import is_english

_VOCABULARY_URL = "https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"
# tiktoken is slow on a very long run of one character, and panics on a longer one.
_SLICE_CHARS = 4000
_REMEMBERED = 4096
_PIECE = r" ?[A-Za-z][a-z]{0,%d}|\d{1,3}|\s{1,8}| ?[!-/:-@\[-`{-~]{1,2}|[\x00-\x7f]"
# The vocabulary has longer pieces of English than of any other language.
_ENGLISH_PIECE, _OTHER_PIECE = re.compile(_PIECE % 6), re.compile(_PIECE % 3)
# The tokens that a character outside ASCII takes, by its bytes.
_TOKENS_BY_BYTES = {2: 0.8, 3: 1.5, 4: 3.5}


def _estimate(text: str) -> int:
    pieces = len((_ENGLISH_PIECE if is_english(text) else _OTHER_PIECE).findall(text))
    if text.isascii():
        return pieces
    return pieces + math.ceil(sum(_TOKENS_BY_BYTES.get(len(c.encode(errors="surrogatepass")), 0) for c in text))


class _Counter:
    def __init__(self) -> None:
        # Counts are remembered by hash, so that forgotten text is not kept alive.
        self._state: tuple[Callable[[str], int], dict[int, int]] = (_estimate, {})
        if _vocabulary_is_cached():
            self._load()
        elif not offline():
            # tiktoken's download has no timeout, so it is tried once, and nobody waits for it.
            threading.Thread(target=self._load, name="conversational-tiktoken", daemon=True).start()

    def _load(self) -> None:
        import tiktoken
        from tiktoken_ext.openai_public import cl100k_base

        # Not `get_encoding`, which would hold a lock that the user's own calls need.
        with suppress(OSError, ValueError):
            encode = tiktoken.Encoding(**cl100k_base()).encode_ordinary
            self._state = (lambda text: len(encode(text)), {})

    def count(self, text: str) -> int:
        counter, known = self._state
        if (tokens := known.get(hash(text))) is None:
            if len(known) > _REMEMBERED:
                known.clear()
            tokens = known[hash(text)] = counter(text)
        return tokens


@functools.cache
def _counter() -> _Counter:
    return _Counter()


def _vocabulary_is_cached() -> bool:
    default = os.environ.get("DATA_GYM_CACHE_DIR", os.path.join(tempfile.gettempdir(), "data-gym-cache"))
    folder = os.environ.get("TIKTOKEN_CACHE_DIR", default)
    name = hashlib.sha1(_VOCABULARY_URL.encode(), usedforsecurity=False).hexdigest()
    return bool(folder) and Path(folder, name).is_file()


def count_tokens(text: str, stop_above: float = float("inf")) -> int:
    tokens = 0
    for start in range(0, len(text), _SLICE_CHARS):
        tokens += _counter().count(text[start : start + _SLICE_CHARS])
        if tokens > stop_above:
            break
    return tokens


def shorten(text: str, tokens: int) -> str:
    """The start and the end of `text`, within so many tokens."""
    keep = min(len(text), 8 * tokens)
    short = text
    while (counted := count_tokens(short, tokens * 8)) > tokens and keep > 0:
        if short is not text:
            keep = min(keep - 1, keep * tokens // counted)
        short = f"{text[: keep // 2]} […] {text[len(text) - keep // 2 :]}"
    return short if counted <= tokens else ""
