"""The options of `with_memory`, their defaults and their checks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from datetime import tzinfo
from typing import Any, Literal, TypedDict, get_args

from conversational.clock import as_zone
from conversational.errors import InvalidInputError, SessionOwnerError
from conversational.inputs import as_count, as_fraction, as_id, suggestion
from conversational.metadata import as_metadata, as_where, narrowed_where

Placement = Literal["exchange", "user", "system", "inline", "none"]

# From a call's arguments and its result to the text that is kept of it, or to None.
Formatter = Callable[[dict[str, Any], str], str | None]
RememberedTools = bool | Collection[str] | Mapping[str, bool | Formatter]

DEFAULT_PROFILE_TOKENS = 1250
# With `profile=True`, notes have so much room besides.
_NOTES_TOKENS = 750

_SWITCHES = (
    "fail_on_recall_error", "fail_on_store_error", "store_tool_messages", "enabled", "trim_thread", "store",
    "store_unfinished",
)  # fmt: skip
_FOR_ONE_CALL = ("enabled", "store", "timezone", "metadata", "where")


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
    trim_thread: bool
    trusted_callers: Collection[str]
    store: bool
    store_unfinished: bool
    metadata: Mapping[str, Any] | None
    where: Mapping[str, Any] | None
    remember_tools: RememberedTools
    shared: Collection[str]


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
    trim_thread: bool = False
    trusted_callers: Collection[str] = ()
    store: bool = True
    store_unfinished: bool = False
    metadata: Mapping[str, Any] | None = None
    where: Mapping[str, Any] | None = None
    remember_tools: RememberedTools = False
    shared: Collection[str] = ()

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        for name in given:
            if name in ("redact", "max_age", "max_messages", "notes", "embedder"):
                raise InvalidInputError(f"{name} is a setting of the memory. Pass VectorMemory(location, {name}=...).")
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
        object.__setattr__(self, "trusted_callers", _as_ids(self.trusted_callers, "trusted_callers", "my-backend"))
        object.__setattr__(self, "shared", _as_ids(self.shared, "shared", "team/support"))
        object.__setattr__(self, "remember_tools", _as_tools(self.remember_tools))
        object.__setattr__(self, "metadata", as_metadata(self.metadata))
        object.__setattr__(self, "where", as_where(self.where))
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool):
                raise InvalidInputError(f"{name} must be True or False.")
        for name in ("input_key", "output_key", "history_key"):
            if (key := getattr(self, name)) is not None and not (isinstance(key, str) and key):
                raise InvalidInputError(f"{name} must be the name of a key in the agent's state.")
        if self.placement not in get_args(Placement):
            raise InvalidInputError(f"That is no placement. {suggestion(str(self.placement), get_args(Placement))}")

    def narrowed(self, given: object) -> Options:
        """With one call's `memory_options`. A client may control those, so they cannot widen anything."""
        if given is None:
            return self
        if not isinstance(given, Mapping) or any(name not in _FOR_ONE_CALL for name in given):
            raise InvalidInputError(
                f"memory_options must be a dict with no keys but {', '.join(_FOR_ONE_CALL)}. "
                "Set other options where the agent is wrapped."
            )
        asked, own = Options(**given), self.metadata or {}
        if any(own.get(key, value) != value for key, value in (asked.metadata or {}).items()):
            raise InvalidInputError("memory_options cannot replace a key of the wrap's metadata. Use another key.")
        return replace(
            self,
            enabled=self.enabled and asked.enabled,
            store=self.store and asked.store,
            timezone=asked.timezone or self.timezone,
            metadata={**(asked.metadata or {}), **own},
            where=narrowed_where(self.where, asked.where),
        )

    def check_user(self, user_id: str | None) -> None:
        if user_id in self.shared:
            raise SessionOwnerError(
                "This user_id is listed in `shared`, so what a turn said would reach every user. Pass the person's "
                "own user_id. To write to a shared memory, call its pin or add."
            )

    def formatter_of(self, tool: str) -> bool | Formatter:
        """False if the tool's calls are not to be kept."""
        return (
            self.remember_tools.get(tool, False)
            if isinstance(self.remember_tools, Mapping)
            else bool(self.remember_tools)
        )

    def changes_from(self, wrap: Options) -> dict[str, Any]:
        """The `memory_options` that narrow `wrap` to these."""
        return {name: getattr(self, name) for name in _FOR_ONE_CALL if getattr(self, name) != getattr(wrap, name)}

    @property
    def zone(self) -> tzinfo | None:
        return as_zone(self.timezone) if self.timezone else None

    @property
    def profile_tokens(self) -> int:
        return DEFAULT_PROFILE_TOKENS if self.profile is True else int(self.profile)

    @property
    def notes_tokens(self) -> int:
        """A number for `profile` is the size of all of it."""
        return _NOTES_TOKENS if self.profile is True else 0

    def for_recall(self) -> dict[str, Any]:
        """The options that `Memory.recall` acts on. Those that are off by default are left out unless they are on."""
        names = ["short_term_messages", "long_term_messages", "min_similarity", "max_context_tokens"]
        names += [name for name in ("profile", "timezone", "where", "remember_tools", "shared") if getattr(self, name)]
        return {name: getattr(self, name) for name in names}


def _as_ids(value: object, name: str, example: str) -> tuple[str, ...]:
    if value is None or isinstance(value, str):
        value = [] if value is None else [value]
    if not isinstance(value, Collection) or isinstance(value, Mapping):
        raise InvalidInputError(f"{name} must be a list of ids, such as [{example!r}].")
    return tuple(dict.fromkeys(as_id(item, f"An id in {name}") for item in value))


def _as_tools(value: object) -> RememberedTools:
    if value is None or isinstance(value, bool):
        return bool(value)
    value = [value] if isinstance(value, str) else value
    if isinstance(value, Collection):
        pairs = value.items() if isinstance(value, Mapping) else [(tool, True) for tool in value]
        tools: list[tuple[Any, Any]] = [
            (getattr(tool, "name", tool), how) for tool, how in pairs
        ]  # A tool stands for its name.
        if all(isinstance(name, str) and name and (isinstance(how, bool) or callable(how)) for name, how in tools):
            return dict(tools)
    raise InvalidInputError(
        "remember_tools must be True, a list of tool names, or a dict from a name to True or to a function "
        "format(args, result)."
    )


OPTION_NAMES = tuple(option.name for option in fields(Options))
