"""The two ways to run a local model."""

from __future__ import annotations

import json
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from conversational.embedders.base import Vectors
from conversational.embedders.recipe import Recipe, pool

_BATCH_TOKENS = 512
# How an ONNX file names another that holds weights: the key "location", and then a value with its length.
_LOCATION = re.compile(rb"\n\x08location\x12[\x01-\x7f]")
_LARGEST_WITH_OUTSIDE_WEIGHTS = 64 << 20
_TYPES = {"tensor(int32)": np.int32, "tensor(int64)": np.int64, "tensor(float16)": np.float16}


class OnnxNetwork:
    """A tokenizer, and a network on ONNX Runtime."""

    def __init__(self, tokenizer_file: Path, model_file: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, when the runtime is imported.
        import onnxruntime
        import tokenizers

        onnxruntime.disable_telemetry_events()
        settings = {**json.loads(tokenizer_file.read_bytes()), "padding": None, "truncation": None}
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # 1.x, or 0.x
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # A spinning thread takes the processor from the agent, and on few cores from the thread that it waits for.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(str(model_file), options, providers=["CPUExecutionProvider"])
        self._inputs = self._session.get_inputs()
        self._outputs = [output.name for output in self._session.get_outputs()]

    def embed(self, texts: Sequence[str], recipe: Recipe) -> Vectors:
        encoded, most = [self._tokenizer.encode(text).ids for text in texts], recipe.max_tokens
        encoded = [ids if len(ids) <= most else ids[: most - 1] + ids[-1:] for ids in encoded]
        has_own = recipe.is_pooled_inside and "sentence_embedding" in self._outputs
        vectors: dict[int, Vectors] = {}
        for batch in _batches([len(ids) for ids in encoded]):
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            mask = np.zeros_like(ids)
            for row, position in enumerate(batch):
                ids[row, : len(encoded[position])] = encoded[position]
                mask[row, : len(encoded[position])] = 1
            feed = {wanted.name: _input(wanted, ids, mask) for wanted in self._inputs}
            [output] = self._session.run(["sentence_embedding" if has_own else self._outputs[0]], feed)
            pooled = output if output.ndim == 2 else pool(output, mask, recipe.pooling)
            vectors.update(zip(batch, pooled, strict=True))
        return np.stack([vectors[position] for position in range(len(texts))])


class TorchNetwork:
    """A model that has no ONNX file, run by sentence-transformers. Its prefixes are added by the caller."""

    def __init__(self, source: str, *, may_download: bool) -> None:
        from sentence_transformers import SentenceTransformer

        self._model = SentenceTransformer(source, device="cpu", local_files_only=not may_download)

    def embed(self, texts: Sequence[str], recipe: Recipe) -> Vectors:
        return np.asarray(self._model.encode(list(texts), prompt="", show_progress_bar=False))


def outside_weights(model_file: Path) -> list[str]:
    """The names of the files beside it that hold its weights."""
    if not 0 < model_file.stat().st_size <= _LARGEST_WITH_OUTSIDE_WEIGHTS:
        return []
    with model_file.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        names = {data[found.end() : found.end() + found[0][-1]] for found in _LOCATION.finditer(data)}
    return sorted(name.decode() for name in names if re.fullmatch(rb"\w[\w.-]*", name))


def _input(wanted: Any, ids: Any, mask: Any) -> Any:
    """A decoder also takes positions, and a cache of earlier tokens, which is empty here."""
    if wanted.name.startswith("past_key_values"):
        shape = [len(ids), *(size if isinstance(size, int) else 0 for size in wanted.shape[1:])]
        return np.zeros(shape, _TYPES.get(wanted.type, np.float32))
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    known = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return known.get(wanted.name, np.zeros_like(ids)).astype(_TYPES.get(wanted.type, np.float32))


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Group texts of like length, shortest first, so that little is spent on padding."""
    batch: list[int] = []
    for position in sorted(range(len(lengths)), key=lengths.__getitem__):
        length = lengths[position]
        if batch and ((len(batch) + 1) * length > _BATCH_TOKENS or length > 1.25 * lengths[batch[0]] + 2):
            yield batch
            batch = []
        batch.append(position)
    yield batch
