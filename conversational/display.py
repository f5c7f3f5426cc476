"""Show things in a notebook or a terminal. Stored text is always escaped, and nothing is fetched."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

    from conversational.records import Hit, Note, Recall, Session

# Control characters, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Colours are inherited or translucent grey, so that they suit any theme.
_RULE = "1px solid rgba(128,128,128,.35)"
_CELL = f"text-align:left;vertical-align:top;padding:2px 12px 2px 0;border:0;border-bottom:{_RULE};color:inherit"
_WHOLE = 10**7
_ROLES = {"human": "user", "ai": "assistant"}


def printable(text: str) -> str:
    """Spell out characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, width: int = 200) -> str:
    flat = " ".join(text[: width * 4].split())
    return printable(flat if len(flat) <= width and len(text) <= width * 4 else flat[: width - 1] + "…")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def speaker(message: BaseMessage) -> str:
    role = _ROLES.get(message.type) or getattr(message, "role", message.type)
    return f"{role} {message.name}" if message.name else role


@dataclass
class Table:
    """Rows under a title. The last column is the wide one. `below` is HTML of our own."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    # A longer cell is cut.
    width: int = 200
    below: str = ""

    def text(self) -> str:
        """It names the columns only if there are too many to tell apart."""
        head = [self.columns] if len(self.columns) > 2 else []
        rows = [[one_line(cell, self.width) for cell in row] for row in (*head, *self.rows)]
        widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.title, *lines] if self.title else lines)

    def html(self) -> str:
        head = "".join(f'<th style="{_CELL};opacity:.65;font-weight:400">{escape(name)}</th>' for name in self.columns)
        body = "".join(self._row(row) for row in self.rows)
        return (
            f'<div style="margin-top:8px;font-weight:600">{escape(self.title)}</div>'
            '<table style="border-collapse:collapse;margin:0;font-size:inherit;color:inherit;table-layout:auto">'
            f'<tr style="background:none">{head}</tr>{body}</table>{self.below}'
        )

    def _row(self, row: Sequence[str]) -> str:
        styles = [_CELL + ";white-space:nowrap" * (" " not in cell and len(cell) < 20) for cell in row[:-1]]
        styles.append(f"{_CELL};overflow-wrap:anywhere;min-width:11em")
        cells = (
            f'<td dir="auto" style="{style}">{escape(one_line(cell, self.width))}</td>'
            for style, cell in zip(styles, row, strict=True)
        )
        return f'<tr style="background:none">{"".join(cells)}</tr>'


@dataclass
class View:
    """A heading, an optional row of steps, and the tables that have any rows."""

    heading: str
    tables: Sequence[Table] = ()
    steps: Sequence[str] = field(default_factory=list)
    # Text that a notebook shows as it is, when it is unfolded.
    block: str = ""

    def text(self) -> str:
        steps = [" → ".join(map(one_line, self.steps))] if self.steps else []
        return "\n".join([one_line(self.heading), *steps, *(table.text() for table in self.tables if table.rows)])

    def html(self) -> str:
        box = f"display:inline-block;border:{_RULE};border-radius:6px;padding:2px 8px;margin:3px 0"
        steps = " → ".join(f'<span style="{box}">{escape(one_line(step))}</span>' for step in self.steps)
        tables = "".join(table.html() for table in self.tables if table.rows)
        if self.block:
            style = "white-space:pre-wrap;overflow-wrap:anywhere;color:inherit;background:none;font-size:12px"
            tables += (
                '<details style="margin-top:8px"><summary>The block, as the model reads it</summary>'
                f'<pre style="{style}">{escape(printable(self.block))}</pre></details>'
            )
        # The classes stop notebooks from typesetting text between dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font:13px/1.45 system-ui,sans-serif;max-width:64em">'
            f'<div style="font-weight:600">{escape(one_line(self.heading))}</div><div>{steps}</div>{tables}</div>'
        )


def hits_table(title: str, hits: Sequence[Hit]) -> Table:
    """A partner has a row of its own, under its hit."""
    rows = []
    for hit in hits:
        rows.append([_score(hit), f"{hit.similarity:.2f}", f"{hit.at:%Y-%m-%d}", hit.reason, *_said(hit)])
        if partner := hit.partner:
            rows.append(["↳", "", f"{partner.at:%Y-%m-%d}", "its partner", *_said(partner)])
    return Table(title, ["score", "similarity", "date", "reason", "speaker", "text"], rows, _WHOLE)


def profile_table(title: str, profile: Sequence[Hit]) -> Table:
    rows = []
    for hit in profile:
        who, text = _said(hit)
        asked = f"({hit.partner.excerpt}) " if hit.partner else ""
        rows.append([_score(hit), f"{hit.at:%Y-%m-%d}", hit.reason, who, asked + text])
    return Table(title, ["score", "date", "kind", "speaker", "text"], rows, _WHOLE)


def _score(hit: Hit) -> str:
    return "" if hit._score is None else f"{hit._score:.1f}"


def _said(hit: Hit) -> list[str]:
    has_failed = hit._is_action and getattr(hit.message, "status", None) == "error"
    return [speaker(hit.message) + " (failed)" * has_failed, hit.excerpt]


def sessions_table(sessions: Sequence[Session]) -> Table:
    rows = [[f"{s.updated_at:%Y-%m-%d %H:%M}", f"{s.messages:,}", s.user_id or "", s.session_id] for s in sessions]
    return Table("", ["updated (UTC)", "messages", "user", "session"], rows)


def hits_view(hits: Sequence[Hit]) -> View:
    if hits and not any(hit.reason for hit in hits):  # They were listed, and not ranked.
        rows = [[f"{hit.at:%Y-%m-%d %H:%M}", hit.session_id, hit.message.id or "", *_said(hit)] for hit in hits]
        return View(counted(len(hits), "message"), [Table("", ["time", "session", "id", "speaker", "text"], rows)])
    return View(counted(len(hits), "hit"), [hits_table("", hits)])


def notes_view(notes: Sequence[Note]) -> View:
    rows = [[f"{n.at:%Y-%m-%d}", f"replaced {n.kind}" if n.replaced_by else n.kind, n.id, n.text] for n in notes]
    return View(counted(len(notes), "note"), [Table("", ["date", "kind", "id", "text"], rows)])


def recall_view(recall: Recall) -> View:
    budget = "" if recall.max_tokens is None else f" of {recall.max_tokens:,}"
    shared: list[Any] = recall.shared
    notices = [[item.key, item.text] for item in shared if hasattr(item, "key")]
    shared_hits = [hit for item in shared if not hasattr(item, "key") for hit in (item, *item._later)]
    return View(
        f"Recall: {recall.tokens:,}{budget} tokens",
        [
            Table("Shared pins", ["key", "text"], notices, _WHOLE),
            hits_table("Shared", shared_hits),
            Table("Pinned", ["key", "text"], [[pin.key, pin.text] for pin in recall.pinned], _WHOLE),
            profile_table("Profile", recall.profile),
            hits_table("Relevant", recall.relevant),
            profile_table("Actions", recall.actions),
            Table("Recent window", ["speaker", "text"], [_replayed(message) for message in recall.history], _WHOLE),
            Table("Dropped", ["why", "text"], [[item.reason, item.excerpt or item.id] for item in recall.dropped]),
            Table("Errors", ["error"], [[error] for error in recall.errors]),
        ],
        block=recall.text,
    )


def _replayed(message: BaseMessage) -> list[str]:
    calls = [f"{call['name']}({call['args']})" for call in getattr(message, "tool_calls", ())]
    return [speaker(message), " ".join([message.text, *calls])]
