"""A sentence model on ONNX Runtime. No key, and no text leaves the machine."""

from __future__ import annotations

import json
import os
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from conversational.concurrency import ForkAware, inherited
from conversational.embedders.base import Embedder, Vectors
from conversational.embedders.recipe import Recipe, pool
from conversational.errors import EmbeddingError, InvalidInputError, describe
from conversational.inputs import offline

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_MODEL_FILES = ("onnx/model.onnx", "model.onnx")
_MAX_TOKENS = 256
_BATCH_TOKENS = 512
_RETRY_SECONDS = 60.0


class LocalEmbedder(Embedder, ForkAware):
    batch_chars = 16_000

    def __init__(self, source: str) -> None:
        self._source = source or _DEFAULT_MODEL
        self.named_exactly = self._source == _DEFAULT_MODEL
        self.name = "local" if self.named_exactly else f"local:{source}"
        folder = Path(self._source).expanduser()
        self._folder = folder.absolute() if folder.is_dir() else None
        if self._folder is None and (folder.is_absolute() or source.startswith(".")):
            raise InvalidInputError(f"There is no folder {folder}. Name one with tokenizer.json and model.onnx in it.")
        self._model: _Model | None = None
        self._use_model_files = True
        self.symmetric = True if self.named_exactly else None
        self._failure: EmbeddingError | None = None
        self._failed_at = 0.0
        ForkAware.__init__(self)

    def _start(self) -> None:
        if self._model is not None:
            inherited.append(self._model)
        self._model = None
        self._loading = threading.Lock()

    def _embed(self, texts: Sequence[str], query: bool) -> Vectors:
        with self._gate.passage():
            model = self._model or self._load(query)
            recipe = model.recipe if self._use_model_files else Recipe()
            prefix = recipe.query_prefix if query else recipe.document_prefix
            return model.embed([prefix + text for text in texts], recipe.pooling)

    def use_model_files(self, wanted: bool) -> bool:
        if self.named_exactly:
            return False
        self._use_model_files, self.symmetric = wanted, None
        return True

    def _load(self, query: bool) -> _Model:
        # After one failure no turn waits on the network again: only background work downloads.
        failure = self._failure
        if not self._loading.acquire(blocking=failure is None or not query):
            raise EmbeddingError(str(failure))
        try:
            if self._model is None:
                due = not query and time.monotonic() - self._failed_at > _RETRY_SECONDS
                self._model = self._read(download=not offline() and (self._failure is None or due))
            return self._model
        finally:
            self._loading.release()

    def _read(self, *, download: bool) -> _Model:
        try:
            # The model comes last, so that once it is cached, the small files beside it are too.
            tokenizer = self._find(["tokenizer.json"], download)
            recipe = Recipe() if self.named_exactly else Recipe.read(lambda name: self._optional(name, download))
            return _Model(tokenizer, self._find(_MODEL_FILES, download), recipe)
        except Exception as error:  # The hub, the tokenizer and the runtime each have their own.
            if download:
                self._failed_at = time.monotonic()
            # The first cause is kept, so that the trouble is reported, and logged, as one.
            self._failure = self._failure or EmbeddingError(
                f"The model {self._source} could not be loaded ({describe(error)}), so recall uses recency and "
                "keywords until it can. Connect to the network once, or pass embedder='local:<folder>' or None."
            )
            raise EmbeddingError(str(self._failure)) from error

    def _optional(self, name: str, download: bool) -> dict[str, Any]:
        """A JSON file of the model's, or nothing. A model that is already here starts without the network."""
        with suppress(FileNotFoundError):
            self._find(_MODEL_FILES, download=False)
            download = False
        try:
            return dict(json.loads(self._find([name], download).read_text("utf-8-sig")))
        except FileNotFoundError:
            return {}

    def _find(self, names: Sequence[str], download: bool) -> Path:
        if self._folder is not None:
            return next(
                (self._folder / name for name in names if (self._folder / name).is_file()), self._folder / names[0]
            )
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # In a notebook without widgets, tqdm warns when it is imported, and then shows a text bar.
        warnings.filterwarnings("ignore", "IProgress not found")
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError

        revision = _DEFAULT_REVISION if self.named_exactly else None
        for name in names:
            if isinstance(cached := try_to_load_from_cache(self._source, name, revision=revision), str):
                return Path(cached)
        for name in names if download else ():
            with suppress(EntryNotFoundError):
                # This fails at once without a network, where the download would retry for half a minute.
                get_hf_file_metadata(hf_hub_url(self._source, name, revision=revision))
                return Path(hf_hub_download(self._source, name, revision=revision))  # Shows a progress bar.
        raise FileNotFoundError(names[0])


class _Model:
    """A tokenizer and a network."""

    def __init__(self, tokenizer_file: Path, model_file: Path, recipe: Recipe) -> None:
        self.recipe = recipe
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
        self._inputs = [item.name for item in self._session.get_inputs()]

    def embed(self, texts: Sequence[str], pooling: str) -> Vectors:
        encoded = [self._tokenizer.encode(text).ids for text in texts]
        encoded = [ids if len(ids) <= _MAX_TOKENS else ids[: _MAX_TOKENS - 1] + ids[-1:] for ids in encoded]
        vectors: dict[int, Vectors] = {}
        for batch in _batches([len(ids) for ids in encoded]):
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            mask = np.zeros_like(ids)
            for row, position in enumerate(batch):
                ids[row, : len(encoded[position])] = encoded[position]
                mask[row, : len(encoded[position])] = 1
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            output = self._session.run(None, {name: feed[name] for name in self._inputs})[0]
            pooled = output if output.ndim == 2 else pool(output, mask, pooling)
            vectors.update(zip(batch, pooled, strict=True))
        return np.stack([vectors[position] for position in range(len(texts))])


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
