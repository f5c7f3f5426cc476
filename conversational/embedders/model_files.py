"""A local model's files: in a folder, in the hub's cache, or on the hub."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


class ModelFiles:
    """`source` is a folder, or a repository's id."""

    def __init__(self, source: str, revision: str | None, *, may_download: bool) -> None:
        self.source, self.revision, self._may_download = source, revision, may_download
        self.is_folder = Path(source).is_dir()

    def find(self, names: Sequence[str]) -> Path | None:
        """The first of these that the model has. What the hub is known to lack is not asked for again."""
        if self.is_folder:
            return next((Path(self.source, name) for name in names if Path(self.source, name).is_file()), None)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # In a notebook without widgets, tqdm warns when it is imported, and then shows a text bar.
        warnings.filterwarnings("ignore", "IProgress not found")
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

        cached = {name: try_to_load_from_cache(self.source, name, revision=self.revision) for name in names}
        if path := next((path for path in cached.values() if isinstance(path, str)), None):
            return Path(path)
        for name in [name for name, known in cached.items() if known is None and self._may_download]:
            try:
                # This fails at once without a network, where the download would retry for half a minute.
                with suppress(EntryNotFoundError):
                    get_hf_file_metadata(hf_hub_url(self.source, name, revision=self.revision))
                return Path(hf_hub_download(self.source, name, revision=self.revision))  # Shows a progress bar.
            except EntryNotFoundError:
                continue
            except HfHubHTTPError as error:  # A mirror may not say that it is the file that is missing.
                if error.response.status_code != 404:
                    raise
        return None

    def require(self, name: str) -> Path:
        if path := self.find([name]):
            return path
        raise FileNotFoundError(name)

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file of the model's, or nothing."""
        path = self.find([name])
        return dict(json.loads(path.read_text("utf-8-sig"))) if path else {}
