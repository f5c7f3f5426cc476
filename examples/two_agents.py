"""Two agents in sequence on one memory. Nothing is injected: each reads the memory through its own template."""

from pathlib import Path

from langchain.agents import create_agent
from langgraph.graph import START, MessagesState, StateGraph

from conversational import VectorMemory, load_options, recall_prompt, with_memory
from conversational.testing import StandInModel

model = StandInModel()  # It can only quote its prompt. Put any chat model here.

understanding = (
    recall_prompt("""Say in one line what the user wants.
Recent turns:
{_mem.chat_history.history}""")
    | model
)

response = create_agent(
    model,
    middleware=[
        recall_prompt("""Answer the user. An analyst read their message as: {intent}
Always true:
{_mem.pinned}
Recent turns:
{_mem.chat_history.history}
Earlier, and related:
{_mem.chat_history.relevant}""")
    ],
)


class State(MessagesState):
    intent: str


def understand(state: State):
    return {"intent": understanding.invoke(state).text}


def respond(state: State):
    return response.invoke(state, context={"intent": state["intent"]})


workflow = StateGraph(State).add_sequence([understand, respond]).add_edge(START, "understand").compile()

memory = VectorMemory()
memory.pin("allergy", "I am allergic to peanuts.", session_id="demo")
chat = with_memory(workflow, memory, **load_options(Path(__file__).with_name("chat.yaml")))

for line in ("My sister lives in Porto.", "It rained all day.", "I fixed my bike.", "Where does my sister live?"):
    result = chat.invoke({"messages": [("user", line)], "session_id": "demo"})
    print(line, "→", result["messages"][-1].text)
