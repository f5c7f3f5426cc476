"""One agent of every kind, each around a stand-in model."""

import operator
import warnings
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

from deepagents import create_deep_agent
from helpers import call, echo, weather
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    convert_to_messages,
    convert_to_openai_messages,
    trim_messages,
)
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, create_react_agent
from langgraph.types import Command, Send, interrupt
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm
from pydantic import BaseModel

from conversational.testing import StandInModel

KINDS = {}
warnings.filterwarnings("ignore", ".*create_react_agent")


def kind(build):
    KINDS[build.__name__] = build
    return build


def line(schema, saver, *nodes, compile=(), **schemas):
    return (
        StateGraph(schema, **schemas)
        .add_sequence(nodes)
        .add_edge(START, nodes[0].__name__)
        .compile(saver, **dict(compile))
    )


def plain(model):
    """The same stand-in, for graphs that have no tools."""
    model.reply = lambda messages: f"Re: {messages[-1].text.rpartition('</memory>')[2].strip()[-30:]}"
    return model


@kind
def agent(model, saver):
    return create_agent(model, [weather], system_prompt="Be brief.", checkpointer=saver, name="helper")


@kind
def approval(model, saver):
    return create_agent(model, [weather], middleware=[HumanInTheLoopMiddleware({"weather": True})], checkpointer=saver)


@kind
def summarising(model, saver):
    middleware = SummarizationMiddleware(StandInModel(reply=lambda _: "Summary."), trigger=("messages", 100))
    return create_agent(model, [weather], middleware=[middleware], checkpointer=saver)


@kind
def redacting(model, saver):
    return create_agent(model, [weather], middleware=[PIIMiddleware("email")], checkpointer=saver)


@kind
def limited(model, saver):
    return create_agent(model, [weather], middleware=[ModelCallLimitMiddleware(thread_limit=2)], checkpointer=saver)


class Forecast(BaseModel):
    outlook: str


@kind
def structured(model, saver):
    model.reply = lambda _: AIMessage("", tool_calls=[call("Forecast", outlook="sunny")])
    return create_agent(model, [], response_format=ToolStrategy(Forecast), checkpointer=saver)


@kind
def prebuilt(model, saver):
    def trim(state):
        return {"llm_input_messages": trim_messages(state["messages"], max_tokens=50, token_counter=len)}

    return create_react_agent(model, [weather], prompt="Be brief.", pre_model_hook=trim, checkpointer=saver)


@kind
def breakpoint_before_tools(model, saver):
    return create_react_agent(model, [weather], interrupt_before=["tools"], checkpointer=saver)


def delegate(messages):
    if messages[-1].type == "human":
        return AIMessage("", tool_calls=[call("transfer_to_worker")])
    return "The worker is done."


@kind
def supervisor(model, saver, wrap=lambda worker: worker):
    model.reply = lambda messages: "The worker's answer."
    worker = wrap(create_agent(model, [weather], name="worker"))
    return create_supervisor([worker], model=StandInModel(reply=delegate)).compile(saver)


class Counting(TypedDict):
    messages: Annotated[list, add_messages]
    steps: Annotated[list, operator.add]
    topic: str


@kind
def typed_dict(model, saver):
    def plan(state, writer):
        writer("planning")
        return {"steps": ["plan"]}

    def answer(state):
        return {"messages": [plain(model).invoke(state["messages"])], "steps": [state["topic"]]}

    return line(Counting, saver, plan, answer)


class Model(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages]
    steps: Annotated[list[str], operator.add] = []


@dataclass
class Data:
    messages: Annotated[list, add_messages]
    steps: Annotated[list, operator.add] = field(default_factory=list)


def by_attribute(schema, model, saver):
    def answer(state):
        return {"messages": plain(model).invoke(state.messages), "steps": ["answer"]}

    return line(schema, saver, answer)


@kind
def pydantic_state(model, saver):
    return by_attribute(Model, model, saver)


@kind
def dataclass_state(model, saver):
    return by_attribute(Data, model, saver)


@kind
def appended(model, saver):
    def answer(state):
        return {"messages": [("assistant", plain(model).invoke(state["messages"]).text)]}

    return line(TypedDict("State", {"messages": Annotated[list, operator.add]}), saver, answer)


@kind
def rebuilt_without_ids(model, saver):
    def answer(state):
        messages = convert_to_messages(state["messages"])
        return {"messages": convert_to_openai_messages([*messages, plain(model).invoke(messages)])}

    return line(TypedDict("State", {"messages": list}), saver, answer)


@kind
def transcript_channel(model, saver):
    def answer(state):
        return {"messages": [plain(model).invoke(state["messages"])]}

    from langgraph.channels.transcript import TranscriptChannel  # The oldest supported LangGraph lacks it.

    return line(TypedDict("State", {"messages": Annotated[list, TranscriptChannel]}), saver, answer)


@kind
def private_messages(model, saver):
    def answer(state: Counting):
        reply = plain(model).invoke(state["messages"])
        return {"messages": [reply], "topic": reply.text}

    return line(Counting, saver, answer, output_schema=TypedDict("Output", {"topic": str}))


@kind
def nested(model, saver):
    builder = StateGraph(MessagesState).add_node("inner", create_agent(model, [weather]))
    return builder.add_edge(START, "inner").compile(saver)


@kind
def nested_with_its_own_thread(model, saver):
    inner = create_agent(model, [weather], checkpointer=True if saver else None)
    return StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile(saver)


@kind
def fanned_out(model, saver):
    def expert(state):
        return Command(update={"messages": [plain(model).invoke(state["messages"])]})

    builder = StateGraph(MessagesState).add_node(expert)
    return builder.add_conditional_edges(START, lambda state: [Send("expert", state)], ["expert"]).compile(saver)


@kind
def asks_back(model, saver):
    def confirm(state):
        return {"topic": str(interrupt("Sure?"))}

    def answer(state):
        return {"messages": [plain(model).invoke(state["messages"])]}

    return line(Counting, saver, confirm, answer)


@kind
def functional(model, saver):
    @task
    def think(messages):
        return plain(model).invoke(messages)

    @entrypoint(checkpointer=saver)
    def workflow(inputs, previous=None):
        messages = add_messages(previous or [], inputs["messages"])
        messages = add_messages(messages, think(messages).result())
        return entrypoint.final(value={"messages": messages}, save=messages)

    return workflow


@kind
def deep(model, saver):
    return create_deep_agent(model, [weather], checkpointer=saver)


@kind
def swarm(model, saver):
    def hand_over(messages):
        return AIMessage("", tool_calls=[call("transfer_to_second")])

    model.reply = lambda messages: "The second's answer."
    first = create_agent(StandInModel(reply=hand_over), [create_handoff_tool(agent_name="second")], name="first")
    return create_swarm([first, create_agent(model, name="second")], default_active_agent="first").compile(saver)


@kind
def agentic_rag(model, saver):
    """It retrieves through a tool, and takes the first message for the question."""

    def decide(state):
        return {"messages": [AIMessage("", tool_calls=[call("weather", city="Oslo")])]}

    def answer(state):
        return {"messages": [plain(model).invoke([HumanMessage(state["messages"][0].text)])]}

    steps = [decide, ("retrieve", ToolNode([weather])), answer]
    return StateGraph(MessagesState).add_sequence(steps).add_edge(START, "decide").compile(saver)


@kind
def reflection(model, saver):
    """It stops by counting messages, and rebuilds them with their roles swapped."""

    def generate(state):
        return {"messages": [plain(model).invoke(state["messages"])]}

    def reflect(state):
        first, *rest = state["messages"]
        swapped = [first, *({"ai": HumanMessage, "human": AIMessage}[m.type](m.content) for m in rest)]
        return {"messages": [HumanMessage(f"Critique {len(swapped)}")]}

    builder = StateGraph(MessagesState).add_node(generate).add_node(reflect).add_edge(START, "generate")
    builder.add_conditional_edges("generate", lambda state: END if len(state["messages"]) % 6 == 0 else "reflect")
    return builder.add_edge("reflect", "generate").compile(saver)


@kind
def network(model, saver):
    """A worker's last message is turned into a user's, with a name."""
    worker = create_agent(model, [weather])

    def researcher(state):
        *work, last = worker.invoke(state)["messages"]
        return Command(update={"messages": [*work, HumanMessage(last.content, name="researcher")]}, goto=END)

    return StateGraph(MessagesState).add_node(researcher).add_edge(START, "researcher").compile(saver)


# These read messages by their position, or count them.
BY_POSITION = ("agentic_rag", "reflection")


class Rag(TypedDict, total=False):
    question: str
    history: list
    documents: list
    answer: str


@kind
def rag(model, saver):
    def retrieve(state):
        return {"documents": ["A document."], "question": f"rewritten {state['question']}"}

    def generate(state):
        return {"answer": plain(model).invoke([*state.get("history", []), ("user", state["question"])]).text}

    return line(Rag, saver, retrieve, generate)


RAG_KEYS = {"input_key": "question", "output_key": "answer", "history_key": "history"}


def one_call(messages):
    """Parallel tools would finish in either order."""
    reply = echo(messages)
    return reply if isinstance(reply, str) else AIMessage("", tool_calls=reply.tool_calls[:1])


def build(name, saver=None):
    model = StandInModel(reply=one_call)
    return model, KINDS[name](model, saver)
