"""`redact`: change every text of a message before it is stored."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from conversational.calls import is_action, searched_text
from conversational.credentials import MASK, Secret, answers_in, echoes_in, find_secrets, kind_asked_for, mask, masked
from conversational.errors import InvalidInputError, describe
from conversational.inputs import storable
from conversational.messages import annotated, annotations_of, other_fields, text_of
from conversational.records import Record

# Outside a tool's data, these fields of a message or of a block say what it is, or are encoded, and hold no words.
_STRUCTURE = frozenset((
    "type", "id", "call_id", "tool_call_id", "name", "role", "status", "digest", "mime_type", "media_type", "base64",
    "signature", "encrypted_content", "cache_control", "response_metadata", "usage_metadata", "__bytes__",
))  # fmt: skip
_TOOLS_DATA = ("args", "input", "artifact")
_ENCODED_CHARS, _SEEN_CHARS = 2000, 20_000
_ROLES = {"human": "user", "ai": "assistant"}


class Redactor:
    """Applies a user's function; or with none, masks credentials."""

    def __init__(self, function: Callable[[str], str] | None) -> None:
        self._function = function

    @classmethod
    def of(cls, redact: object) -> Redactor | None:
        if redact is None or isinstance(redact, bool):
            return cls(None) if redact else None
        if not callable(redact):
            raise InvalidInputError("redact must be True, False, or a function from text to text.")
        return cls(redact)

    def text(self, text: str) -> str:
        if self._function is None:
            return mask(text)
        try:
            redacted = self._function(text) if text else text
        except Exception as error:  # Its message, and so its traceback, may quote the text.
            raise InvalidInputError(f"redact raised {describe(error)}, so the text was not used. Fix it.") from None
        if not isinstance(redacted, str):
            raise InvalidInputError(f"redact returned a {type(redacted).__name__}. Make it return a string.")
        return storable(redacted)

    def value(self, key: str, text: str) -> str:
        """A pin's text, whose key may be all that says that it is a credential."""
        return MASK if self._is_secret(key, text) else self.text(text)

    def _is_secret(self, key: str, text: str) -> bool:
        return (
            not self._function
            and len(text) <= 200
            and text.count(" ") < 4
            and mask(f'{key}: "{text}"') == f'{key}: "{MASK}"'
        )

    def records(
        self, records: Sequence[Record], before: Sequence[Record] = (), seen: Sequence[BaseMessage] = ()
    ) -> list[Record]:
        """They follow the stored messages `before`, and their model has `seen` those messages unmasked.

        A reply or a tool call may repeat a credential of any of these, without saying what it is.
        """
        if self._function:
            return [self._record(record, self.text) for record in records]
        values, answers = set[str](), dict[str, list[Secret]]()
        asked = [(record.role, record.text) for record in before if not is_action(record)][-1:]
        own = [(record.role, searched_text(record)[0]) for record in records]
        shown = [(_ROLES.get(message.type, "tool"), text_of(message)[:_SEEN_CHARS]) for message in seen]
        for messages in (own, shown):
            kind = ""
            for role, text in (*asked, *messages):
                if role == "user":
                    answers[text] = answers.get(text) or answers_in(text, kind)
                if role in ("user", "assistant"):
                    kind = kind_asked_for(text) if role == "assistant" else ""
                values.update(text[start:end] for start, end, _ in [*find_secrets(text), *answers.get(text, ())])

        def change(text: str) -> str:
            echoes = echoes_in(text, values.__contains__, shortest=4) if values else []
            return masked(text, [*find_secrets(text), *answers.get(text, ()), *echoes])

        return [self._record(record, change) for record in records]

    def _record(self, record: Record, change: Callable[[str], str]) -> Record:
        text, fields = change(record.text), other_fields(record)
        if (changed := self._changed("", fields, change, is_data=False)) == fields:
            return record._replace(text=text)
        extra = json.dumps(changed, separators=(",", ":"))
        return annotated(record._replace(text=text, extra=extra), annotations_of(record))

    def _changed(self, key: str, value: Any, change: Callable[[str], str], *, is_data: bool) -> Any:
        if key == "__bytes__" or (key in _STRUCTURE and not is_data):
            return value
        is_data = is_data or key in _TOOLS_DATA
        if isinstance(value, dict):
            return {name: self._changed(name, item, change, is_data=is_data) for name, item in value.items()}
        if isinstance(value, list):
            return [self._changed(key, item, change, is_data=is_data) for item in value]
        if not isinstance(value, str) and not (is_data and type(value) is int):
            return value
        text = str(value)
        if key in ("data", "url", "file_data", "image_url") and len(text) > _ENCODED_CHARS and " " not in text:
            return value
        if is_data and self._is_secret(key, text):
            return MASK
        return value if (changed := change(text)) == text else changed
