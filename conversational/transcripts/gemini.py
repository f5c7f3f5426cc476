"""Gemini's part of Google Takeout's "My Activity": an entry for each prompt, newest first, with its reply as HTML."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import date
from html.parser import HTMLParser

from conversational.clock import at_offset
from conversational.transcripts.fields import Fields, Warn, made_up_id, objects_in, take_time

_PRODUCT = re.compile("gemini|bard", re.IGNORECASE)
_PROMPTED = re.compile(r"\s*Prompted\s", re.IGNORECASE)
# In other languages, a prompt follows a few words and a colon.
_LABEL = re.compile(r"[^:：\n]{1,40}[:：]\s*")
_CONVERSATION = re.compile(r"gemini\.google\.com/app/(?:c/)?(\w{1,64})")
_BLOCKS = frozenset(("p", "br", "li", "tr", "pre", "div", "blockquote", "h1", "h2", "h3", "h4", "h5", "h6"))


def fits(fields: Fields) -> bool:
    is_geminis = "safehtmlitem" in fields or _PRODUCT.search(f"{fields.get('header')} {fields.get('products')}")
    return fields.keys() >= {"header", "title", "time"} and bool(is_geminis)


def read(entries: list[Fields], warn: Warn) -> Iterator[Fields]:
    """An entry that links to no conversation goes in a session for its day, whose id no other person's has."""
    days: dict[date, str] = {}
    is_in_english = any(_PROMPTED.match(entry["title"]) for entry in entries)
    timed = [(take_time({"time": entry["time"]}) or (0, 0), entry) for entry in reversed(entries)]
    for time, entry in sorted(timed, key=lambda pair: pair[0]):
        title, replies, at = entry["title"], objects_in(entry.get("safehtmlitem")), at_offset(*time)
        opening = _PROMPTED.match(title) or (_LABEL.match(title) if replies and not is_in_english else None)
        if not opening and (is_in_english or not replies):
            warn("an activity that is not a prompt")
            continue
        link = _CONVERSATION.search(f"{entry.get('titleurl')} {entry.get('details')}")
        name, prompt = made_up_id("gemini", (time[0], title)), title[opening.end() if opening else 0 :]
        session = link[1] if link else days.setdefault(at.date(), f"{at.date()}-{name[-8:]}")
        shared = {"at": at, "session_id": f"gemini-{session}"}
        yield {"role": "user", "content": prompt, "id": name, **shared}
        for reply in replies[-1:]:  # Any others were made again.
            yield {"role": "assistant", "content": _Text.of(reply["html"]), "id": f"{name}-reply", **shared}


class _Text(HTMLParser):
    """The words of a page, with a line for each block."""

    def __init__(self) -> None:
        super().__init__()
        self._parts: list[str] = []

    @classmethod
    def of(cls, html: str) -> str:
        parser = cls()
        parser.feed(html)
        parser.close()
        return "\n".join(line.rstrip() for line in "".join(parser._parts).split("\n") if line.strip())

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._parts.append("\n" * (tag in _BLOCKS))

    def handle_endtag(self, tag: str) -> None:
        self._parts.append("\t" if tag in ("td", "th") else "\n" * (tag in _BLOCKS))

    def handle_data(self, data: str) -> None:
        if not self.cdata_elem:  # A script's, or a style's.
            self._parts.append(data)
