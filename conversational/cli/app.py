"""The commands."""

import sys
import time
from importlib.util import find_spec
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
    require_known,
    require_scope,
)
from conversational.display import counted, printable
from conversational.errors import ConversationalError, InvalidInputError

_NO_SUCH_MESSAGE = "There is no such message. `conversational show` lists their ids."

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
def mcp(
    user: Annotated[str, typer.Option(metavar="ID", help="The one user whose memory is served.")],
    allow_forget: Annotated[bool, typer.Option("--allow-forget", help="Let the client erase messages.")] = False,
    redact: Annotated[bool, typer.Option("--redact", help="Mask credentials before they are stored.")] = False,
    memory: Location = None,
    embedder: Embedder = None,
    index: Index = "exact",
) -> None:
    """Serve one user's memory to an MCP client, over standard input and output."""
    from conversational.inputs import as_id

    if not find_spec("mcp"):
        raise ConversationalError("The MCP server is an extra. In the clone, run: pip install '.[mcp]'")
    from conversational.cli.mcp import serve

    user_id = as_id(user, "--user")
    with open_memory(memory, embedder, index, create=True, redact=redact) as opened:
        opened._check()
        serve(opened, user_id, allow_forget=allow_forget)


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
    """Print the messages and pins of a session, or of all a user's, with their ids."""
    from conversational.memory.pinning import in_force

    require_scope(session := name or session, user)
    with open_memory(memory, "none") as opened:
        require_known(opened, session, user)
        log = opened._log
        names = [session] if session else [found.session_id for found in reversed(opened.sessions(user))]
        pins = [
            *(log.pins(user_id=user) if user else ()),
            *(pin for each in names for pin in log.pins(session_id=each)),
        ]
        records = [record for each in names for record in log.read(each)]
        latest = records[0 if limit is None else max(0, len(records) - limit) :]
        output.transcript(latest, in_force(dict.fromkeys(pins)), as_json, with_sessions=not session)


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
    require_scope(session, user)
    with open_memory(memory, embedder, index) as opened:
        require_known(opened, None if user else session, user)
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
    require_scope(session, user)
    with open_memory(memory, embedder, index) as opened:
        found = opened.search(query, session_id=session, user_id=user, limit=limit, min_similarity=min_similarity)
        if not found and not (opened.sessions(user) if user else opened.count(session or "")):
            output.warn("There is no such session or user. `conversational sessions` lists them.")
        output.hits(found, as_json)


@app.command()
def edit(
    message: Annotated[str, typer.Argument(metavar="MESSAGE_ID", help="As `show` gives it.")],
    text: str,
    session: Session = None,
    user: User = None,
    memory: Location = None,
    embedder: Embedder = None,
    index: Index = "exact",
) -> None:
    """Replace a message's text. The old text is erased for good."""
    require_scope(session, user)
    with open_memory(memory, embedder, index) as opened:
        names = [session] if session else [found.session_id for found in opened.sessions(user)]
        having = [name for name in names if opened._log.find(name, [message])]
        if not having:
            raise ConversationalError(_NO_SUCH_MESSAGE)
        if len(having) > 1:
            raise InvalidInputError("Several of this user's sessions have a message of that id. Pass --session.")
        opened.edit(message, text, session_id=having[0], user_id=user)
    print("1 message edited.")


@app.command()
def pin(
    key: str,
    text: str,
    session: Session = None,
    user: User = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="When it lapses, as in 2025-01-31.")] = None,
    memory: Location = None,
) -> None:
    """Give every turn of a session, or of a user, a fact. The same key replaces its fact."""
    from conversational.inputs import as_timestamp

    require_scope(session, user)
    if until is not None and as_timestamp(until, "--until") <= time.time():
        raise InvalidInputError("--until has passed; a date means the start of that day. Give a later one.")
    with open_memory(memory, "none") as opened:
        try:
            require_known(opened, session, user)
        except ConversationalError:
            output.warn("Nothing else is stored under this id. If it is mistyped, unpin this.")
        opened.pin(key, text, session_id=session, user_id=user, until=until)
    print("Pinned.")


@app.command()
def unpin(key: str, session: Session = None, user: User = None, memory: Location = None) -> None:
    """Erase a pin."""
    require_scope(session, user)
    with open_memory(memory, "none") as opened:
        if not opened.unpin(key, session_id=session, user_id=user):
            raise ConversationalError(
                "There is no such pin here. `conversational show` lists them; a session's pin needs its --session."
            )
    print("Unpinned.")


@app.command()
def forget(
    session: Session = None,
    user: User = None,
    turn: Annotated[str | None, typer.Option(metavar="ID", help="One turn; `show --json` gives its id.")] = None,
    messages: Annotated[
        list[str] | None, typer.Option("--message", metavar="ID", help="One message; `show` gives its id.")
    ] = None,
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

    if messages and len(messages) > 1:
        raise InvalidInputError("--message takes one id. Run the command once for each; nothing was erased.")
    message = messages[0] if messages else None
    filters: dict[str, Any] = given(session_id=session, user_id=user, turn_id=turn, before=before, message_id=message)
    if message is not None:
        require_scope(session, user)
    if filters.keys() <= {"before"} and not (filters and all_sessions):
        raise InvalidInputError("Say what to forget: --session, --user or --turn, or --before with --all-sessions.")
    target = Filter.parse(**filters, all_sessions=all_sessions)
    with open_memory(memory, embedder, index) as opened:
        selected = target.select(opened._log) if message is not None or not yes else []
        count = sum(len(selection.records) for selection in selected)
        if message is not None and not count:
            raise ConversationalError(_NO_SUCH_MESSAGE)
        if not yes:
            pins = "" if turn or before or message else ", with their pins"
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
    """Import a dump, messages as JSON, or an export of ChatGPT, Claude, Claude Code, Gemini or LibreChat."""
    for file in files:
        if not file.exists():
            raise InvalidInputError(f"There is no file {file}. Check the path.")
    with open_memory(memory, embedder, index, create=True) as opened:
        unowned = {found.session_id for found in opened.sessions() if not found.user_id}
        output.count("imported", opened._load(files, session, user), as_json)
        claimed = [found for found in opened.sessions() if found.user_id and found.session_id in unowned]
        if claimed:
            said = f"{counted(len(claimed), 'session')} that had no owner now {'have' if claimed[1:] else 'has'} one"
            print(said + (f": {printable(user)}." if user else "."), file=sys.stderr if as_json else sys.stdout)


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
