"""The options that commands share, and opening the memory that they name."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from conversational.errors import InvalidInputError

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
    location: str | None, embedder: str | None, index: str = "exact", *, create: bool = False, notes: Any = None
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
    return VectorMemory(open_backend(location, create=create), embedder=choice, index=index, notes=notes)


def given(**filters: Any) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value is not None}


def require_session(session: str | None) -> str:
    if session is None:
        raise InvalidInputError("Name a session with --session. `conversational sessions` lists them.")
    return session
