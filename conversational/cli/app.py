"""The commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from conversational.cli import output
from conversational.cli.shared import (
    BaseUrl,
    Embedder,
    Index,
    Json,
    Location,
    Session,
    SessionArgument,
    User,
    given,
    open_memory,
    require_session,
)
from conversational.display import counted
from conversational.errors import ConversationalError, InvalidInputError

app = typer.Typer(
    help="Short- and long-term memory for any LangGraph agent.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("conversational"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    model: Annotated[str | None, typer.Option(help="An OpenAI-compatible model. Without one, a stand-in.")] = None,
    base_url: BaseUrl = None,
    memory: Annotated[str | None, typer.Option(metavar="LOCATION", help="By default, a temporary file.")] = None,
    embedder: Embedder = None,
    index: Index = "exact",
    long_term_messages: Annotated[
        int, typer.Option(min=0, help="0 turns recall by relevance, and the profile, off.")
    ] = 5,
) -> None:
    """Watch an agent remember across a restart."""
    from conversational.cli.demo import run_demo

    run_demo(model, base_url, memory, embedder, index, long_term_messages)


@app.command()
def chat(
    session: Annotated[str, typer.Option(metavar="ID", help="The conversation to continue or begin.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="An OpenAI-compatible model.")],
    base_url: BaseUrl = None,
    user: User = None,
    memory: Location = None,
    embedder: Embedder = None,
    index: Index = "exact",
    profile: Annotated[bool, typer.Option(help="Give the model what you have said about yourself.")] = True,
    notes: Annotated[str | None, typer.Option(metavar="MODEL", help="A model that keeps facts and summaries.")] = None,
) -> None:
    """Chat in the terminal with a model that remembers between runs."""
    from conversational.cli.chat import chat_model, note_model, run_chat

    llm = chat_model(model, base_url)
    with open_memory(memory, embedder, index, create=True, notes=notes and note_model(notes, base_url)) as opened:
        run_chat(llm, opened, session, user, profile=profile)
        if notes:
            opened.flush()  # The sitting is over.


@app.command()
def sessions(
    memory: Location = None, user: User = None, as_json: Json = False, embedder: Embedder = None, index: Index = "exact"
) -> None:
    """List sessions, most recently updated first."""
    with open_memory(memory, "none") as opened:
        output.sessions(opened.sessions(user), as_json)


@app.command()
def show(
    name: SessionArgument = None,
    session: Session = None,
    user: User = None,
    limit: Annotated[int | None, typer.Option(min=0, help="Only the latest so many messages.")] = None,
    memory: Location = None,
    as_json: Json = False,
    embedder: Embedder = None,
    index: Index = "exact",
) -> None:
    """Print a session's messages and pins."""
    session_id = require_session(name or session)
    with open_memory(memory, "none") as opened:
        pins, records = opened.pins(session_id=session_id, user_id=user), opened._log.read(session_id)
        if not records and not pins:
            raise ConversationalError("There is no such session. `conversational sessions` lists them.")
        output.transcript(records[0 if limit is None else max(0, len(records) - limit) :], pins, as_json)


@app.command()
def profile(
    user: User = None,
    session: Session = None,
    tokens: Annotated[int, typer.Option(min=1, help="The profile's size.")] = 1250,
    memory: Location = None,
    embedder: Embedder = None,
    index: Index = "exact",
    as_json: Json = False,
) -> None:
    """Print what is known about a user, or about a session's user."""
    if session is None and user is None:
        raise InvalidInputError("Say whose profile: pass --user or --session.")
    with open_memory(memory, embedder, index) as opened:
        output.profile(opened._profile(session, user, tokens), as_json)


@app.command()
def notes(
    model: Annotated[str, typer.Option(metavar="NAME", help="The model that takes them.")],
    base_url: BaseUrl = None,
    session: Session = None,
    user: User = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    memory: Location = None,
    embedder: Embedder = None,
    index: Index = "exact",
) -> None:
    """Have a model note the history that has no notes. It first shows how many calls that takes."""
    from conversational.cli.chat import note_model

    scope = given(session_id=session, user_id=user)
    with open_memory(memory, embedder, index, notes=note_model(model, base_url)) as opened:
        calls = opened.take_notes(**scope, dry_run=True)
        print(f"This takes {counted(calls, 'call')} of the model, which is sent the messages.")
        if calls and (yes or typer.confirm("Go on?", abort=True, err=True)):
            opened.take_notes(**scope)
            print("The notes are up to date.")


@app.command()
def search(
    query: str,
    session: Session = None,
    user: User = None,
    limit: Annotated[int, typer.Option(min=0)] = 5,
    min_similarity: Annotated[float, typer.Option(min=0, max=1)] = 0.5,
    memory: Location = None,
    embedder: Embedder = None,
    index: Index = "exact",
    as_json: Json = False,
) -> None:
    """Find the most relevant messages of a session or a user."""
    if session is None and user is None:
        raise InvalidInputError("Say where to search: pass --session or --user.")
    with open_memory(memory, embedder, index) as opened:
        output.hits(
            opened.search(query, session_id=session, user_id=user, limit=limit, min_similarity=min_similarity), as_json
        )


@app.command()
def forget(
    session: Session = None,
    user: User = None,
    turn: Annotated[str | None, typer.Option(metavar="ID", help="One turn; `show --json` gives its id.")] = None,
    before: Annotated[str | None, typer.Option(metavar="DATE", help="Only what is older, as in 2025-01-31.")] = None,
    all_sessions: Annotated[bool, typer.Option("--all-sessions", help="Allow --before by itself.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    memory: Location = None,
    embedder: Embedder = None,
    index: Index = "exact",
    as_json: Json = False,
) -> None:
    """Erase what matches all the given filters, for good."""
    from conversational.memory.erasure import Filter

    filters: dict[str, Any] = given(session_id=session, user_id=user, turn_id=turn, before=before)
    if filters.keys() <= {"before"} and not (filters and all_sessions):
        raise InvalidInputError("Say what to forget: --session, --user or --turn, or --before with --all-sessions.")
    target = Filter.parse(**filters, all_sessions=all_sessions)
    with open_memory(memory, embedder, index) as opened:
        if not yes:
            selected = target.select(opened._log)
            count = sum(len(selection.records) for selection in selected)
            pins = "" if turn or before else ", with their pins"
            typer.confirm(
                f"Erase {counted(count, 'message')} in {counted(len(selected), 'session')}{pins}, for good?",
                abort=True,
                err=True,
            )
        output.count("forgotten", opened.forget(**filters, all_sessions=all_sessions), as_json)


@app.command("import")
def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files, folders or zips.")],
    session: Session = None,
    user: User = None,
    memory: Location = None,
    embedder: Embedder = None,
    index: Index = "exact",
    as_json: Json = False,
) -> None:
    """Import a dump, OpenAI or LangChain messages, ShareGPT, or an export of ChatGPT or Claude."""
    for file in files:
        if not file.exists():
            raise InvalidInputError(f"There is no file {file}. Check the path.")
    with open_memory(memory, embedder, index, create=True) as opened:
        output.count("imported", opened._load(files, session, user), as_json)


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="By default, standard output.")] = None,
    session: Session = None,
    user: User = None,
    memory: Location = None,
    as_json: Json = False,
    embedder: Embedder = None,
    index: Index = "exact",
) -> None:
    """Write lossless JSON Lines, of everything unless filtered."""
    with open_memory(memory, "none") as opened:
        if (session or user) and not (
            opened._log.sessions(session_id=session, user_id=user) or opened.pins(session_id=session, user_id=user)
        ):
            raise ConversationalError(
                "Nothing matches, so nothing was written. `conversational sessions` lists the ids."
            )
        if file is None or str(file) == "-":
            output.export(opened, session, user)
        else:
            output.count("exported", opened.dump(file, **given(session_id=session, user_id=user)), as_json)


@app.command()
def reindex(memory: Location = None, embedder: Embedder = None, index: Index = "exact", as_json: Json = False) -> None:
    """Rebuild all vectors, also for a new embedder. If interrupted, run it again to go on."""
    with open_memory(memory, embedder, index) as opened:
        output.count("reindexed", opened.reindex(), as_json)
