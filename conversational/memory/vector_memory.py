"""`VectorMemory`: a memory with recall by relevance."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from langchain_core.embeddings import Embeddings

from conversational.backends import Backend, Location
from conversational.concurrency import off_loop
from conversational.display import counted
from conversational.errors import ConversationalError, InvalidInputError
from conversational.inputs import UNSET, as_count, as_fraction, filter_id
from conversational.memory.browsing import Bounds
from conversational.memory.keys import ScopeKey
from conversational.memory.memory import Id, Memory, Time
from conversational.memory.progress import Progress, reporting
from conversational.memory.recalling import claim
from conversational.memory.searching import Limits, Request, as_query
from conversational.recall.budget import fit
from conversational.records import Dates, Hit, Hits

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

    from conversational.memory.finding import Finding


class VectorMemory(Memory):
    """Recalls by recency and by relevance.

    Args:
        location: None (in process), a path (SQLite), a `postgresql://` URL, or a `Backend`.
        embedder: "local", "multilingual", "local:<hub id or folder>", "openai", "openai:<model>", a LangChain
            `Embeddings`, or None for keywords only.
        index: "exact", "chroma" (beside the file), a Chroma server's URL, a Chroma client, or "pgvector".
        related_cosine: The raw cosine that maps to a similarity of 0.5. By default it is measured for the embedder.
        max_messages: Per session. The oldest whole turns are deleted when the session is added to.
        cache_mb: About how much RAM recently used sessions may hold.
        notes: A chat model, or its name, that keeps facts and summaries in the background. It is sent the messages.
        notes_instructions: Text that is added to each request for notes: what to keep, or in which language.
        max_age: A `timedelta`, or days. Older messages are hidden at once, and erased in the background.
        redact: True masks credentials before they are stored. A function from text to text masks what it likes.
    """

    _finds_hits = True

    def __init__(
        self,
        location: Location = None,
        *,
        embedder: str | Embeddings | None = "local",
        index: Any = "exact",
        related_cosine: float | None = None,
        max_messages: int | None = None,
        cache_mb: int = 256,
        notes: BaseChatModel | str | None = None,
        notes_instructions: str | None = None,
        max_age: timedelta | float | None = None,
        redact: bool | Callable[[str], str] = False,
    ) -> None:
        # Imported here, so that importing the package does not import NumPy.
        from conversational.embedders import open_embedder
        from conversational.indexes import check_index, open_index
        from conversational.memory.engine import Engine

        model = off_loop(partial(open_embedder, embedder))
        check_index(index)
        if related_cosine is not None and as_fraction(related_cosine, "related_cosine") in (0, 1):
            raise InvalidInputError("related_cosine must lie between 0 and 1. Try 0.3, or 0.5 for the plain cosine.")
        if notes is None and notes_instructions is not None:
            raise InvalidInputError("notes_instructions needs a model. Pass notes= too.")
        if notes is not None:
            from conversational.memory.notes.model import NoteModel
            from conversational.memory.notes.taker import NoteTaker

            note_model = off_loop(partial(NoteModel, notes, notes_instructions))
            if isinstance(location, Backend):
                location.read_notes("")  # Refuses a backend that keeps none.
        super().__init__(location, max_messages=max_messages, cache_mb=cache_mb, max_age=max_age, redact=redact)
        log = self._log
        try:
            outside = off_loop(partial(open_index, index, log, in_process=location is None)) if model else None
        except BaseException:
            self.close()
            raise
        transient = location is None or not log.keeps_vectors
        self._engine = off_loop(
            partial(Engine, log, self._cache_bytes, model, outside, related_cosine, transient, self._policy.redacted)
        )
        if notes is not None:
            self._note_taker = NoteTaker(log, self._policy, note_model, self._engine.embedding, self._engine.secrets_of)

    def search(
        self,
        query: str,
        *,
        session_id: Id | None = None,
        user_id: Id | None = None,
        limit: int = 5,
        min_similarity: float = 0.5,
        after: Time | None = None,
        before: Time | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> list[Hit]:
        """The most relevant messages of a session, or of all a user's sessions, best first. The filters are `browse`'s.

        Whatever has been added is found by keyword at once. If the embedder is failing, that is logged, and each
        hit's `cosine` is None.
        """
        session, user = self._ids(session_id, user_id)
        bounds = Bounds.parse(after, before, where)
        request = Request(
            self._policy.redacted(as_query(query)),
            as_count(limit, "limit"),
            as_fraction(min_similarity, "min_similarity"),
        )
        with self._searching(request, session, user, bounds) as finding:
            return finding.for_search() if finding else Hits()

    def take_notes(
        self, *, session_id: Id = UNSET, user_id: Id = UNSET, progress: Progress | None = None, dry_run: bool = False
    ) -> int:
        """Note all the history that has no notes, of everyone unless filtered. Returns the number of its batches.

        Each takes a call of the model, and a few more calls link their facts. What was set aside is tried again.
        `progress` gets the calls done and their total, before the first too; without it, a terminal shows a bar.
        `dry_run` only counts them.
        """
        if self._note_taker is None:
            raise InvalidInputError("This memory has no model for notes. Open it with VectorMemory(..., notes=model).")
        from conversational.memory.notes.taker import calls_for

        needed = self._note_taker.needed(filter_id(session_id, "session_id"), filter_id(user_id, "user_id"))
        calls = calls_for(needed)
        if not dry_run:
            with reporting(f"Noting, in {counted(calls, 'call')}", progress) as report:
                if not self._note_taker.take(needed, report):
                    raise ConversationalError("The model for notes is failing; the log says how. Call again to go on.")
        return calls

    def _profile(self, session_id: Id | None, user_id: Id | None, tokens: int) -> list[Hit]:
        """What matters whatever is asked. Unlike `recall`, this claims no session."""
        session, user = self._ids(session_id, user_id)
        user = user or self._log.owner_of(session or "")
        with self._searching(Request("", 0, 0, tokens), session, user, Bounds()) as finding:
            return fit([], [], finding.for_turn(), Dates(""), None, tokens).profile if finding else Hits()

    @contextmanager
    def _searching(
        self, request: Request, session: str | None, user: str | None, bounds: Bounds
    ) -> Iterator[Finding | None]:
        """A ranking, with its scope locked."""
        log = self._log
        if session and user and self.count(session):
            claim(log, session, user)
        search = self._started_engine().search(ScopeKey.widest(session, user), request, for_turn=False)
        limits = Limits(bounds.since(self._policy.oldest()))
        search.prepare(limits)
        if not search.is_needed:
            yield None
            return
        with search.locked() as scope:
            yield search.find(scope, limits)
