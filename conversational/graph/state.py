"""Read and copy graph state, be it a dict, a pydantic model or a dataclass."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from pydantic import BaseModel


def fields_of(state: Any) -> Mapping[Any, Any]:
    if isinstance(state, Mapping):
        return state
    if isinstance(state, BaseModel) and not isinstance(state, BaseMessage):
        return vars(state)
    if dataclasses.is_dataclass(state) and not isinstance(state, type):
        return {field.name: getattr(state, field.name, None) for field in dataclasses.fields(state)}
    return {}


def with_fields(state: Any, changes: Mapping[Any, Any]) -> Any:
    """A copy with some fields changed. Validators are not run again."""
    if not changes:
        return state
    if isinstance(state, Mapping):
        return {**state, **changes}
    if isinstance(state, BaseModel):
        return state.model_copy(update=changes)
    changed = copy.copy(state)
    for name, value in changes.items():
        object.__setattr__(changed, name, value)
    return changed
