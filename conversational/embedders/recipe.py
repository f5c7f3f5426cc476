"""How a local model wants to be used, as its sentence-transformers files say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conversational.embedders.base import Vectors

# How many tokens a model is given if it does not say, and at most.
MAX_TOKENS, _MOST_TOKENS = 256, 1024

_POOLINGS = {"pooling_mode_cls_token": "cls", "pooling_mode_lasttoken": "lasttoken", "pooling_mode_max_tokens": "max"}


class Recipe(NamedTuple):
    """How its tokens' vectors become one, what goes in front of a query and of a document, and how much it reads."""

    pooling: str = "mean"
    query_prefix: str = ""
    document_prefix: str = ""
    max_tokens: int = MAX_TOKENS
    # Whether to take the network's own `sentence_embedding`, if it has one.
    is_pooled_inside: bool = False

    @classmethod
    def read(cls, file: Callable[[str], dict[str, Any]]) -> Recipe:
        """`file` gives one of the model's JSON files by its name, or an empty dict."""
        modes, settings = file("1_Pooling/config.json"), file("config_sentence_transformers.json")
        pooling = next((name for key, name in _POOLINGS.items() if modes.get(key)), modes.get("pooling_mode", "mean"))
        prompts = settings.get("prompts") or {}
        default = prompts.get(settings.get("default_prompt_name"), "")
        document = next((prompts[name] for name in ("document", "passage", "corpus") if prompts.get(name)), default)
        max_tokens = min(file("sentence_bert_config.json").get("max_seq_length") or MAX_TOKENS, _MOST_TOKENS)
        return cls(pooling, prompts.get("query") or default, document, max_tokens, is_pooled_inside=True)

    def as_of(self, storage_format: int | None) -> Recipe:
        """As the release that wrote that format read it."""
        if storage_format == 1:
            return Recipe()
        return Recipe(*self[:3]) if storage_format == 2 else self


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
