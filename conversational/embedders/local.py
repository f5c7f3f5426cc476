"""A sentence model on this machine. No key, and no text leaves it."""

from __future__ import annotations

import importlib.util
import threading
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from conversational.concurrency import ForkAware, inherited
from conversational.embedders.base import Embedder, Vectors
from conversational.embedders.model_files import ModelFiles
from conversational.embedders.networks import OnnxNetwork, TorchNetwork, outside_weights
from conversational.embedders.recipe import Recipe
from conversational.errors import EmbeddingError, InvalidInputError, describe
from conversational.inputs import offline

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_MODEL_FILES = ("onnx/model.onnx", "model.onnx")
_RETRY_SECONDS = 60.0


class LocalEmbedder(Embedder, ForkAware):
    """It runs on ONNX Runtime if the model has such a file, and otherwise through sentence-transformers."""

    batch_chars = 16_000

    def __init__(self, source: str) -> None:
        self._source = MULTILINGUAL if source == "multilingual" else source or _DEFAULT_MODEL
        self.named_exactly = self._source == _DEFAULT_MODEL
        self.has_model_files = not self.named_exactly
        self.name = "local" if self.named_exactly else f"local:{self._source}"
        folder = Path(self._source).expanduser()
        if folder.is_dir():
            self._source = str(folder.absolute())
        elif folder.is_absolute() or source.startswith("."):
            raise InvalidInputError(f"There is no folder {folder}. Name one with tokenizer.json and model.onnx in it.")
        self._model: tuple[OnnxNetwork | TorchNetwork, Recipe] | None = None
        self._storage_format: int | None = None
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
            network, recipe = self._model or self._load(query)
            recipe = recipe.as_of(self._storage_format)
            prefix = recipe.query_prefix if query else recipe.document_prefix
            return network.embed([prefix + text for text in texts], recipe)

    def read_files_as(self, storage_format: int | None) -> None:
        if self.has_model_files:
            self._storage_format, self.symmetric = storage_format, None

    def _load(self, query: bool) -> tuple[OnnxNetwork | TorchNetwork, Recipe]:
        # After one failure no turn waits on the network again: only background work downloads.
        failure = self._failure
        if not self._loading.acquire(blocking=failure is None or not query):
            raise EmbeddingError(str(failure))
        try:
            due = not query and time.monotonic() - self._failed_at > _RETRY_SECONDS
            download = not offline() and (self._failure is None or due)
            self._model = self._model or self._read(download=download)
            return self._model
        except Exception as error:  # The hub, the tokenizer and the runtime each have their own.
            if download:
                self._failed_at = time.monotonic()
            # The first cause is kept, so that the trouble is reported, and logged, as one.
            self._failure = self._failure or self._explained(error)
            raise EmbeddingError(str(self._failure)) from error
        finally:
            self._loading.release()

    def _read(self, *, download: bool) -> tuple[OnnxNetwork | TorchNetwork, Recipe]:
        files = ModelFiles(self._source, _DEFAULT_REVISION if self.named_exactly else None, may_download=download)
        try:
            return self._read_from(files, download=download)
        except Exception:
            if not download or files.is_folder:
                raise
            # A model that is already here starts without the network, and without the files that only that could give.
            return self._read_from(ModelFiles(self._source, files.revision, may_download=False), download=False)

    def _read_from(self, files: ModelFiles, *, download: bool) -> tuple[OnnxNetwork | TorchNetwork, Recipe]:
        recipe = Recipe() if self.named_exactly else Recipe.read(files.settings)
        if model := files.find(_MODEL_FILES):
            for name in outside_weights(model):
                files.require(str(PurePosixPath("onnx" if model.parent.name == "onnx" else "", name)))
            return OnnxNetwork(files.require("tokenizer.json"), model), recipe
        if self.named_exactly or not files.find(["modules.json", "config.json"]):
            raise FileNotFoundError(_MODEL_FILES[0])
        if not importlib.util.find_spec("sentence_transformers"):
            raise EmbeddingError(
                f"The model {self._source} has no ONNX file, so it needs the 'sentence-transformers' extra. "
                "In the project's folder, run: pip install '.[sentence-transformers]'"
            )
        return TorchNetwork(self._source, may_download=download), recipe

    def _explained(self, error: Exception) -> EmbeddingError:
        if isinstance(error, EmbeddingError):
            return error
        is_here = Path(self._source).is_dir()
        fix = "Check the folder's files" if is_here else "Check its name, connect to the network once"
        return EmbeddingError(
            f"The model {self._source} could not be loaded ({describe(error)}), so recall uses recency and "
            f"keywords until it can. {fix}, or pass embedder='local:<folder>' or None."
        )
