"""What `compare` returns, and how that is shown: a table, a plot and the misses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape
from statistics import fmean
from typing import Any, NamedTuple

from conversational import display
from conversational.memory.explaining import NO_SUCH_MESSAGE, RECALLED
from conversational.records import Recall

_MOST_MISSES_SHOWN = 50
# The plot's size, and the edges of its axes.
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 250, 52, 420, 28, 210
_LINE_HEIGHT = 14


class Outcome(NamedTuple):
    """One question under one setting. `explain` recalls again, and says what became of a message with some words."""

    setting: str
    question: str
    prompt: str
    lacking: list[list[str]]
    is_misled: bool
    tokens: int
    ms: float
    explain: Callable[[str], Recall]


class Comparison:
    """`rows` has a dict for each `setting`, with the shares `answerable` and `misled`, and mean `tokens` and `ms`."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self._outcomes = outcomes
        self.rows: list[dict[str, Any]] = []
        for name in dict.fromkeys(outcome.setting for outcome in outcomes):
            own = [outcome for outcome in outcomes if outcome.setting == name]
            self.rows.append(
                {
                    "setting": name,
                    "answerable": fmean(not outcome.lacking for outcome in own),
                    "misled": fmean(outcome.is_misled for outcome in own),
                    "tokens": fmean(outcome.tokens for outcome in own),
                    "ms": fmean(outcome.ms for outcome in own),
                }
            )

    def __repr__(self) -> str:
        return self._view().text()

    def _repr_html_(self) -> str:
        return self._view().html()

    def _view(self) -> display.View:
        rows = [
            [str(r["setting"]), f"{r['answerable']:.0%}", f"{r['misled']:.0%}", f"{r['tokens']:,.0f}", f"{r['ms']:.1f}"]
            for r in self.rows
        ]
        misses = [(outcome, group) for outcome in self._outcomes for group in outcome.lacking]
        shown = [
            [str(outcome.setting), outcome.question, " or ".join(group), _reason(outcome, group)]
            for outcome, group in misses[:_MOST_MISSES_SHOWN]
        ]
        title = "Misses" if len(shown) == len(misses) else f"Misses: the first {len(shown)} of {len(misses):,}"
        questions = len(self._outcomes) // len(rows)
        return display.View(
            f"{display.counted(len(rows), 'setting')} on {display.counted(questions, 'question')}",
            [
                display.Table("", ["setting", "answerable", "misled", "tokens", "ms"], rows, below=_plot(self.rows)),
                display.Table(title, ["setting", "question", "lacks", "why"], shown),
            ],
        )


def _reason(outcome: Outcome, group: Sequence[str]) -> str:
    reasons = [item.reason for phrase in group for item in outcome.explain(phrase).dropped[:1]]
    reason = next((reason for reason in reasons if not reason.startswith(NO_SUCH_MESSAGE)), None)
    if any(phrase.casefold() in outcome.prompt.casefold() for phrase in group):
        reason = "the prompt has it in another letter case"
    elif reason is None:
        reason = "no stored message has these words" if reasons else "the memory gives no reason"
    elif reason.startswith(RECALLED):
        reason = "its message is quoted, but not with these words"
    return f"{reason}; and the prompt has a stale phrase" if outcome.is_misled else reason


def _plot(rows: Sequence[dict[str, Any]]) -> str:
    """Answerable against tokens. All but the points has the text's colour, so that it suits any theme."""
    most = max(row["tokens"] for row in rows)
    step = next(first * 10**power for power in range(1, 12) for first in (1, 2, 5) if 5 * first * 10**power >= most)
    ticks = range(0, int(most // step + 2) * step, step)

    def place(tokens: float, share: float) -> tuple[float, float]:
        return round(_LEFT + (_RIGHT - _LEFT) * tokens / ticks[-1], 1), round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    def text(x: float, y: float, words: str, anchor: str, opacity: float = 0.7) -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" opacity="{opacity}">{escape(words)}</text>'

    def line(start: tuple[float, float], end: tuple[float, float], opacity: float) -> str:
        return f'<path d="M{start[0]} {start[1]}L{end[0]} {end[1]}" stroke="currentColor" opacity="{opacity}"/>'

    parts = [text(0, 12, "answerable", "start"), text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "tokens a turn", "middle")]
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(line(place(0, share), place(ticks[-1], share), 0.15))
        parts.append(text(_LEFT - 8, place(0, share)[1] + 4, f"{share:.0%}", "end"))
    parts += [text(place(tick, 0)[0], _BOTTOM + 17, f"{tick:,}", "middle") for tick in ticks]
    # The names stand in a column beside the plot, so that those of near points do not overlap.
    points = sorted((place(row["tokens"], row["answerable"])[::-1], str(row["setting"])) for row in rows)
    name_y = 0.0
    for (y, x), name in points:
        name_y = max(y, name_y + _LINE_HEIGHT)
        parts.append(line((x, y), (_RIGHT + 10, name_y), 0.4))
        parts.append(text(_RIGHT + 14, name_y + 4, display.one_line(name, 20), "start", 1))
    parts += [f'<circle cx="{x}" cy="{y}" r="4.5" fill="#3b8eea"/>' for (y, x), _ in points]
    size = f'viewBox="0 0 {_WIDTH} {max(_HEIGHT, name_y + 10)}" width="{_WIDTH}"'
    style = "display:block;max-width:100%;margin-top:12px;font-size:12px"
    look = f'{size} fill="currentColor" style="{style}"'
    return f'<svg role="img" aria-label="Answerable against tokens" {look}>{"".join(parts)}</svg>'
