"""Wrap an agent, and see a fact come back after it has left the recent window."""

from langchain.agents import create_agent

from conversational import with_memory
from conversational.testing import StandInModel

# A stand-in that can only quote its prompt. Put any chat model here, such as "openai:gpt-4.1-mini".
agent = create_agent(StandInModel())
chat = with_memory(agent, short_term_messages=2)

for line in ("I'm allergic to peanuts.", "I have a trip next week.", "What am I allergic to?"):
    result = chat.invoke({"messages": [("user", line)], "session_id": "demo"})
    print(line, "→", result["messages"][-1].text)
print(result["memory_report"])
