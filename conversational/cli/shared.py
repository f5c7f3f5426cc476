"""The options that commands share, and opening the memory that they name."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from conversational.errors import ConversationalError, InvalidInputError

if TYPE_CHECKING:
    from conversational.memory.vector_memory import VectorMemory

Location = Annotated[
    str | None,
    typer.Option(
        "--memory",
        metavar="LOCATION",
        envvar="CONVERSATIONAL_MEMORY",
        help="A SQLite file or a postgresql:// URL. By default, a file in your data folder.",
    ),
]
Embedder = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="local (the default), multilingual, local:<model>, openai, openai:<model>, or none."
    ),
]
Index = Annotated[str, typer.Option(metavar="NAME", help="exact, chroma, pgvector, or a Chroma server's URL.")]
Session = Annotated[str | None, typer.Option("--session", metavar="ID", help="A session's id.")]
SessionArgument = Annotated[str | None, typer.Argument(metavar="[SESSION]", help="The same as --session.")]
User = Annotated[str | None, typer.Option("--user", metavar="ID", help="A user's id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="The model's server, if not OpenAI's.")]


def open_memory(
    location: str | None, embedder: str | None, index: str = "exact", *, create: bool = False, **settings: Any
) -> "VectorMemory":
    import platformdirs

    from conversational.backends import open_backend
    from conversational.embedders import open_embedder
    from conversational.indexes import check_index
    from conversational.memory.vector_memory import VectorMemory

    choice = None if (embedder or "").lower() == "none" else embedder or "local"
    open_embedder(choice)  # A mistake in these two must not leave a new file behind.
    check_index(index)
    if location is None:
        location = str(platformdirs.user_data_path("conversational", appauthor=False) / "memory.db")
    return VectorMemory(open_backend(location, create=create), embedder=choice, index=index, **settings)


def given(**filters: Any) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value is not None}


def require_scope(session: str | None, user: str | None) -> None:
    if session is None and user is None:
        raise InvalidInputError("Say whose: pass --session or --user. `conversational sessions` lists them.")


def require_known(memory: "VectorMemory", session: str | None, user: str | None) -> None:
    """So that a mistyped id is not taken for one of which nothing is known."""
    has_pins = memory.pins(session_id=session, user_id=user)
    if not has_pins and not memory._log.sessions(session_id=session, user_id=None if session else user):
        raise ConversationalError(
            f"There is no such {'session' if session else 'user'}. `conversational sessions` lists them."
        )
