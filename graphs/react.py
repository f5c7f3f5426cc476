"""A ReAct agent that can use a tool, and search its own memory."""

from datetime import UTC, datetime

from langchain.agents import create_agent
from langchain_core.tools import tool

from conversational import memory_tools, with_memory


@tool
def current_time() -> str:
    """Get the date and time, in UTC."""
    return datetime.now(UTC).isoformat(timespec="minutes")


def build(model, memory):
    agent = create_agent(model, [current_time, *memory_tools(memory)], system_prompt="Be helpful and brief.")
    return with_memory(agent, memory, name="react")
