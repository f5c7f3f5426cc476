"""A supervisor that hands work to two specialists. One wrap gives all three the memory."""

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph_supervisor import create_supervisor

from conversational import with_memory


@tool
def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


def build(model, memory):
    workers = [
        create_agent(model, [multiply], system_prompt="You do arithmetic.", name="calculator"),
        create_agent(model, system_prompt="You write short, clear texts.", name="writer"),
    ]
    team = create_supervisor(workers, model=model, prompt="Hand arithmetic and writing to your specialists.")
    return with_memory(team.compile(name="team"), memory)
