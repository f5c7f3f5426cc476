"""`trim_thread`: which of the agent's own earlier messages stay in the model's view."""

from __future__ import annotations

from collections.abc import Mapping

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage

from conversational.messages import calls_of
from conversational.options import Options
from conversational.recall.costs import whole_cost

# The rest of the budget is for pins, hits and the profile, and for an excerpt of a turn that is too long to stay.
_THREADS_SHARE = 0.6


def trim(
    earlier: Mapping[str, BaseMessage], options: Options
) -> tuple[dict[str, BaseMessage], list[BaseMessage], int | None]:
    """Return the messages that stay, those that go, and the tokens that are left. Turns stay or go whole."""
    messages, count, budget = list(earlier.values()), options.short_term_messages, options.max_context_tokens
    first = next((n for n, message in enumerate(messages) if not isinstance(message, SystemMessage)), len(messages))
    cut, counted, spent = len(messages), 0, 0
    for start in reversed(range(first, len(messages))):
        if count is not None and counted >= count:
            break
        opens_turn = isinstance(messages[start], HumanMessage) and not isinstance(messages[start - 1], HumanMessage)
        if not opens_turn and start > first:
            continue
        turn = messages[start:cut]
        cost = 0 if budget is None else whole_cost(turn, budget)
        if budget is not None and spent + cost > _THREADS_SHARE * budget:
            break
        cut, spent = start, spent + cost
        counted += sum(message.type != "tool" and not calls_of(message) for message in turn)
    kept = {key: message for n, (key, message) in enumerate(earlier.items()) if not first <= n < cut}
    return kept, messages[first:cut], None if budget is None else budget - spent
