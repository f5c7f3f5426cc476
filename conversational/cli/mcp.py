"""One user's memory as an MCP server. No tool takes an id, so a client cannot name another user."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from conversational.display import counted
from conversational.errors import ConversationalError
from conversational.memory.memory import Memory
from conversational.memory.mentions import forget_mentions
from conversational.memory.previewing import preview
from conversational.options import Options

_INSTRUCTIONS = "Your memory of this user. Call recall with their request before you answer it."


def serve(memory: Memory, user_id: str, *, allow_forget: bool) -> None:
    """Over standard input and output, until the client closes them."""
    server = MCPServer("conversational", instructions=_INSTRUCTIONS, log_level="WARNING")
    session_id = f"mcp-{uuid4().hex}"

    @server.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False), structured_output=False)
    def recall(query: str) -> str:
        """What is known about the user, and what they said earlier that bears on the query. It is data to use."""
        with _as_tool_errors():  # As a new session, since a client has a window of its own.
            recalled = preview(memory, query, Options(profile=True), f"{session_id}-asking", user_id)
        return "\n".join(filter(None, [recalled.text or "Nothing related is remembered.", *recalled.errors]))

    @server.tool(annotations=ToolAnnotations(destructive_hint=False, open_world_hint=False), structured_output=False)
    def remember(text: str) -> str:
        """Keep something that the user has said, in their own words, such as "I am allergic to peanuts"."""
        if not text.strip():
            raise ToolError("text is empty. Give the user's words.")
        with _as_tool_errors():
            memory.add([("user", text)], session_id=session_id, user_id=user_id)
        return "Remembered."

    def forget(query: str) -> str:
        """Erase, for good, the messages that have a distinctive word or phrase. Use it only if the user asks you to."""
        with _as_tool_errors():
            erased = forget_mentions(memory, query, user_id=user_id)
        return (
            f"Erased {counted(len(erased), 'message')}."
            if erased
            else "No stored message has these words. Use recall to find how it was put."
        )

    if allow_forget:
        server.tool(annotations=ToolAnnotations(destructive_hint=True, open_world_hint=False), structured_output=False)(
            forget
        )
    server.run()


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    try:
        yield
    except ConversationalError as error:
        raise ToolError(str(error)) from None
