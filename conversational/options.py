"""The options of `with_memory`, their defaults and their checks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict, get_args

from conversational.clock import as_zone
from conversational.errors import InvalidInputError
from conversational.inputs import as_count, as_fraction, suggestion

Placement = Literal["exchange", "user", "system", "none"]

DEFAULT_PROFILE_TOKENS = 1200


class OptionArgs(TypedDict, total=False):
    """The keyword form of `Options`, for editors and type checkers."""

    short_term_messages: int | None
    long_term_messages: int
    min_similarity: float
    max_context_tokens: int | None
    profile: bool | int
    timezone: str | None
    placement: Placement
    fail_on_recall_error: bool
    fail_on_store_error: bool
    store_tool_messages: bool
    input_key: str | None
    output_key: str | None
    history_key: str | None
    enabled: bool


@dataclass(frozen=True)
class Options:
    """The checked options of one wrap or one recall. docs/options.md explains each."""

    short_term_messages: int | None = 5
    long_term_messages: int = 5
    min_similarity: float = 0.5
    max_context_tokens: int | None = 4000
    profile: bool | int = False
    timezone: str | None = None
    placement: Placement = "exchange"
    fail_on_recall_error: bool = False
    fail_on_store_error: bool = False
    store_tool_messages: bool = False
    input_key: str | None = None
    output_key: str | None = None
    history_key: str | None = None
    enabled: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        for name in given:
            if name not in OPTION_NAMES:
                raise InvalidInputError(f"There is no option {name!r}. {suggestion(name, OPTION_NAMES)}")
        return cls(**given)

    def __post_init__(self) -> None:
        as_count(self.long_term_messages, "long_term_messages")
        as_fraction(self.min_similarity, "min_similarity")
        if not isinstance(self.profile, bool):
            as_count(self.profile, "profile, if it is not True or False,")
        if self.timezone is not None:
            as_zone(self.timezone)
        for name in ("short_term_messages", "max_context_tokens"):
            if getattr(self, name) is not None:
                as_count(getattr(self, name), name)
        for name in ("fail_on_recall_error", "fail_on_store_error", "store_tool_messages", "enabled"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidInputError(f"{name} must be True or False.")
        for name in ("input_key", "output_key", "history_key"):
            if (key := getattr(self, name)) is not None and not (isinstance(key, str) and key):
                raise InvalidInputError(f"{name} must be the name of a key in the agent's state.")
        if self.placement not in get_args(Placement):
            raise InvalidInputError(f"That is no placement. {suggestion(str(self.placement), get_args(Placement))}")

    @property
    def profile_tokens(self) -> int:
        return DEFAULT_PROFILE_TOKENS if self.profile is True else int(self.profile)

    def for_recall(self) -> dict[str, Any]:
        """The options that `Memory.recall` acts on. Those that are off by default are left out unless they are on."""
        names = ["short_term_messages", "long_term_messages", "min_similarity", "max_context_tokens"]
        names += [name for name in ("profile", "timezone") if getattr(self, name)]
        return {name: getattr(self, name) for name in names}


OPTION_NAMES = tuple(option.name for option in fields(Options))
