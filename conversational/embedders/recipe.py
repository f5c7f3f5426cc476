"""How a local model wants to be used, as its sentence-transformers files say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conversational.embedders.base import Vectors

_POOLINGS = {"pooling_mode_cls_token": "cls", "pooling_mode_lasttoken": "lasttoken", "pooling_mode_max_tokens": "max"}


class Recipe(NamedTuple):
    """How its tokens' vectors become one, and what goes in front of a query and of a document."""

    pooling: str = "mean"
    query_prefix: str = ""
    document_prefix: str = ""

    @classmethod
    def read(cls, file: Callable[[str], dict[str, Any]]) -> Recipe:
        """`file` gives one of the model's JSON files by its name, or an empty dict."""
        modes, settings = file("1_Pooling/config.json"), file("config_sentence_transformers.json")
        pooling = next((name for key, name in _POOLINGS.items() if modes.get(key)), modes.get("pooling_mode", "mean"))
        prompts = settings.get("prompts") or {}
        default = prompts.get(settings.get("default_prompt_name"), "")
        document = next((prompts[name] for name in ("document", "passage", "corpus") if prompts.get(name)), default)
        return cls(pooling, prompts.get("query") or default, document)


def pool(tokens: Vectors, mask: NDArray[np.int64], pooling: str) -> Vectors:
    """One vector for each text of a padded batch. Its length does not matter."""
    pooled: Vectors
    if pooling == "cls":
        pooled = tokens[:, 0]
    elif pooling == "lasttoken":
        pooled = tokens[np.arange(len(tokens)), mask.sum(axis=1) - 1]
    elif pooling == "max":
        pooled = np.where(mask[:, :, None] == 1, tokens, -np.inf).max(axis=1)
    else:
        pooled = np.einsum("btd,bt->bd", tokens, mask.astype(np.float32))
    return pooled
