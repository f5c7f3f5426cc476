"""Cut a long text into passages that an embedder can read whole."""

from __future__ import annotations

from collections.abc import Sequence

Span = tuple[int, int]

# It heads the hits in a prompt, and so also the result of `search_memory`.
HITS_TITLE = "Earlier messages, oldest first:"

# Stored vectors are one per passage, so a change here needs a new `items.VERSION`.
PASSAGE_BYTES, _DATA_BYTES = 900, 420
_BREAKS = ("\n\n", "\n", ". ", "? ", "! ", "。", "; ", ", ", " ")


def passage_spans(text: str, size: int = PASSAGE_BYTES, breaks: Sequence[str] = _BREAKS) -> list[Span]:
    """Return consecutive spans that cover `text`, each ending at the best break near `size` bytes.

    Bytes rather than characters, because scripts that take more bytes also take more tokens.
    """
    weight = len(text.encode("utf-8", "replace"))
    if weight <= size:
        return [(0, len(text))]
    limit = size * len(text) // weight
    spans, start = [], 0
    while (left := len(text) - start) > limit:
        # The last two passages share what is left, so that none is a stub.
        reach = limit if left > limit * 3 // 2 else left * 2 // 3
        end = _break_before(text, start + reach // 2, start + reach, breaks)
        spans.append((start, end))
        start = end
    return [*spans, (start, len(text))]


def data_spans(text: str, start: int, end: int) -> list[Span]:
    """The passages of a tool's arguments or result. They are shorter, since data is dense, and end with an object."""
    spans = passage_spans(text[start:end], _DATA_BYTES, ("},", *_BREAKS, ","))
    return [(start + first, start + last) for first, last in spans]


def _break_before(text: str, earliest: int, latest: int, breaks: Sequence[str]) -> int:
    for mark in breaks:
        if (found := text.rfind(mark, earliest, latest)) >= 0:
            return found + len(mark)
    return latest


def is_search_result(role: str, text: str) -> bool:
    return role == "tool" and text.startswith(f"{HITS_TITLE}\n- ")
