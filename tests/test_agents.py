"""Models, chains and functions; agents inside other graphs; and what passes through the wrap."""

import asyncio
import threading
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from agents import RAG_KEYS, Rag, build, line, plain, supervisor
from helpers import ask, assert_valid, call, echo, exchange, react, seen, texts, thread
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.tools import tool
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command

from conversational import MemoryRecall, MemoryStore, SimpleMemory, current_recall, with_memory
from conversational.testing import StandInModel

PROMPT = ChatPromptTemplate([("system", "Answer in {language}."), MessagesPlaceholder("messages")])


def as_async(model):
    async def agent(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return agent


CALLABLES = {
    "model": lambda model: model,
    "bound model": lambda model: model.bind(stop=["x"]).with_retry(),
    "model to string": lambda model: model | StrOutputParser(),
    "chain": lambda model: PROMPT | model,
    "chain to string": lambda model: PROMPT | model | StrOutputParser(),
    "function": lambda model: lambda state: model.invoke(state["messages"]).text,
    "function of the whole list": lambda model: (
        lambda state: {**state, "messages": [*state["messages"], model.invoke(state["messages"])]}
    ),
    "async function": as_async,
    "graph with retries": lambda model: line(
        MessagesState, None, lambda state: {"messages": model.invoke(state["messages"])}
    ).with_retry(),
}


@pytest.fixture
def remembering():
    memory = SimpleMemory()
    exchange(memory, "Earlier", "Indeed")
    return memory


@pytest.mark.parametrize("saver", [None, InMemorySaver])
@pytest.mark.parametrize("name", CALLABLES)
def test_models_chains_and_functions_take_and_return_messages(name, saver, remembering):
    model = StandInModel(reply=echo)
    chat = with_memory(CALLABLES[name](model), remembering, checkpointer=saver and saver())
    result = chat.invoke(ask("One", language="French"), thread())
    assert texts(result["messages"]) == ["One", "Re: One"] and "session_id" not in result
    assert asyncio.run(chat.ainvoke(ask("Two", language="French"), thread()))["messages"][-1].text == "Re: Two"
    tokens = [token.text for token, _ in chat.stream(ask("Three", language="French"), thread(), stream_mode="messages")]
    assert "".join(tokens) == "Re: Three" and (len(tokens) == 2 or name == "graph with retries")
    expected = ["Earlier", "Indeed", "One", "Re: One", "Two", "Re: Two", "Three"]
    assert [message.text for message in model.prompts[-1] if message.type != "system"] == expected
    assert texts(remembering.history("s")) == [*expected, "Re: Three"]


def test_a_chain_with_its_own_variables(remembering):
    model = StandInModel(reply=echo)
    chain = ChatPromptTemplate([MessagesPlaceholder("history"), ("user", "{question}")]) | model | StrOutputParser()
    with pytest.raises(ValueError, match="input_key"):
        with_memory(chain, remembering)
    chat = with_memory(chain, remembering, **RAG_KEYS)
    assert chat.invoke({"question": "One", "session_id": "new"})["answer"] == "Re: One"
    assert "history" not in chat.invoke({"question": "Two", "session_id": "new"})
    assert texts(model.prompts[-1]) == ["One", "Re: One", "Two"]


@pytest.mark.parametrize(
    ("agent", "options", "hint"),
    [
        (build("rag")[1], {}, "input_key='question'"),
        (build("rag")[1], {**RAG_KEYS, "history_key": "histroy"}, "'history'"),
        ("gpt", {}, "cannot be wrapped"),
        (react(checkpointer=InMemorySaver())[1].with_retry(), {}, "hide its checkpointer"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(agent, options, hint):
    with pytest.raises(ValueError, match=hint):
        with_memory(agent, SimpleMemory(), **options)


def test_a_graph_whose_state_is_the_list(remembering):
    model = StandInModel(reply=echo)
    builder = StateGraph(Annotated[list, add_messages]).add_node("model", model).add_edge(START, "model")
    result = with_memory(builder, remembering).invoke([("user", "One")], {"configurable": {"session_id": "s"}})
    assert (
        [*texts(model.prompts[0]), "Re: One"]
        == ["Earlier", "Indeed", *texts(result)]
        == texts(remembering.history("s"))
    )


def test_an_agent_that_rebuilds_messages_with_fresh_ids_leaks_nothing(remembering):
    def answer(state):
        copies = [type(message)(message.content) for message in state["messages"]]
        return {"messages": add_messages(copies, AIMessage(f"I saw {len(copies)}"))}

    chat = with_memory(line(TypedDict("State", {"messages": list}), None, answer), remembering)

    assert texts(chat.invoke({"messages": [HumanMessage("One")], "session_id": "s"})["messages"]) == ["One", "I saw 3"]
    assert texts(remembering.history("s"))[2:] == ["One", "I saw 3"]


def test_tokens_arrive_while_the_model_is_still_running():
    received = threading.Event()

    class Slow(StandInModel):
        def _stream(self, *arguments, **settings):
            for chunk in super()._stream(*arguments, **settings):
                yield chunk
                assert received.wait(30)

    for _ in with_memory(Slow(reply=echo), SimpleMemory()).stream(ask("Hello"), stream_mode="messages"):
        received.set()
    assert received.is_set()


def test_config_context_store_and_callbacks_pass_through():
    @dataclass
    class Context:
        tenant: str

    @tool("weather")
    def probe(city: str, runtime: ToolRuntime) -> str:
        """Report what the tool can see."""
        config, stored = runtime.config, runtime.store.get(("a",), "k").value
        return f"{runtime.context.tenant} {stored} {config['configurable']['colour']} {'tag' in config['tags']}"

    class Counter(BaseCallbackHandler):
        calls = 0

        def on_chat_model_start(self, *arguments, **settings):
            self.calls += 1

    store, counters = InMemoryStore(), [Counter() for _ in range(3)]
    store.put(("a",), "k", {"v": 1})
    agent = react(tools=[probe], context_schema=Context, store=store)[1]
    agent = agent.with_config(configurable={"colour": "red"}, callbacks=counters[:1])
    chat = with_memory(agent, SimpleMemory()).with_config(callbacks=counters[1:2])
    config = {"configurable": {"colour": "blue"}, "tags": ["tag"], "callbacks": counters[2:]}
    result = chat.invoke(ask("The weather?"), config, context=Context("acme"))
    assert result["messages"][-1].text == "Re: acme {'v': 1} blue True"
    assert [counter.calls for counter in counters] == [2, 2, 2]


def test_a_trace_has_one_root_with_the_three_steps():
    collector = RunCollectorCallbackHandler()
    with_memory(react(name="helper")[1], SimpleMemory()).invoke(ask("Hello"), {"callbacks": [collector]})
    [root] = collector.traced_runs
    assert root.name == "helper" and root.outputs["memory_report"]["stored"]
    assert [run.name for run in root.child_runs] == ["memory_recall", "agent", "memory_store"]
    assert root.child_runs[0].outputs.keys() >= {"history", "relevant", "tokens", "milliseconds"}
    assert [run.name for run in root.child_runs[1].child_runs] == ["model"]


def test_the_recursion_limit_is_the_agents():
    agent = react()[1]
    for graph in (agent, with_memory(agent, SimpleMemory())):
        assert graph.invoke(ask("The weather?"), {"recursion_limit": 4})["messages"]
        with pytest.raises(GraphRecursionError):
            graph.invoke(ask("The weather?"), {"recursion_limit": 2})


def test_editing_a_paused_call_works_as_on_the_bare_agent():
    model, agent = build("breakpoint_before_tools", InMemorySaver())
    chat = with_memory(agent, SimpleMemory())
    pending = chat.invoke(ask("The weather?"), thread())["messages"][-1]
    chat.update_state(thread(), {"messages": [AIMessage("", id=pending.id, tool_calls=[call("weather", city="Oslo")])]})
    chat.invoke(None, thread())
    assert texts(chat.memory.history("s")) == ["The weather?", "Re: Sunny in Oslo"] and len(model.prompts) == 2


def test_a_thread_of_the_bare_agent_continues_wrapped():
    model, agent = react(checkpointer=InMemorySaver())
    agent.invoke(ask("Before"), thread())
    with_memory(agent, SimpleMemory()).invoke(ask("After"), thread())
    assert texts(model.prompts[-1]) == ["Before", "Re: Before", "After"]


def test_a_cached_node_does_not_answer_from_another_session(remembering):
    def answer(state):
        return {"answer": str(len(state["history"]) + len(current_recall().history))}

    builder = StateGraph(Rag).add_node(answer, cache_policy=CachePolicy()).add_edge(START, "answer")
    chat = with_memory(builder.compile(cache=InMemoryCache()), remembering, **RAG_KEYS)
    assert [chat.invoke({"question": "Q", "session_id": name})["answer"] for name in ("s", "other")] == ["4", "0"]


@pytest.mark.parametrize("supervisor_wrapped", [False, True])
def test_a_wrapped_agent_works_as_a_supervisors_worker(remembering, supervisor_wrapped):
    model = StandInModel()
    team = supervisor(model, InMemorySaver(), wrap=lambda worker: with_memory(worker, remembering))
    if supervisor_wrapped:
        result = with_memory(team, remembering).invoke(ask("Delegate this"), thread())
    else:
        result = team.invoke({"messages": ["Delegate this"]}, thread(session_id="s"))
    bare = supervisor(StandInModel(), None).invoke({"messages": ["Delegate this"]})
    assert texts(result["messages"]) == texts(bare["messages"])
    assert seen(model).count("Earlier") == 1
    assert (
        texts(remembering.history("s"))[2:]
        == ["Delegate this", "The worker's answer."] + ["The worker is done."] * supervisor_wrapped
    )


def test_a_hand_off_reaches_the_enclosing_graph(remembering):
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        result = {"role": "tool", "content": "Done", "tool_call_id": runtime.tool_call_id}
        return Command(goto="second", graph=Command.PARENT, update={"messages": [*runtime.state["messages"], result]})

    first = react(lambda _: AIMessage("", tool_calls=[call("transfer")]), [transfer])[1]
    model, second = react(lambda _: "From the second")
    builder = StateGraph(MessagesState).add_node("first", with_memory(first, remembering))
    swarm = builder.add_node("second", with_memory(second, remembering)).add_edge(START, "first").compile()
    result = swarm.invoke({"messages": ["Help"]}, {"configurable": {"session_id": "s"}})
    assert texts(result["messages"]) == ["Help", "", "Done", "From the second"]
    assert texts(remembering.history("s"))[2:] == ["Help", "From the second"]
    assert_valid(model.prompts[0])


def test_an_interrupt_passes_through_an_enclosing_graph(remembering):
    worker = with_memory(react(middleware=[HumanInTheLoopMiddleware({"weather": True})])[1], remembering)

    def delegate(state):
        return {"messages": worker.invoke(ask("The weather?"))["messages"][-1:]}

    outer = line(MessagesState, InMemorySaver(), delegate)
    assert outer.invoke({"messages": ["Go"]}, thread())["__interrupt__"]
    outer.invoke(Command(resume={"decisions": [{"type": "approve"}] * 2}), thread())
    assert texts(remembering.history("s"))[2:] == ["The weather?", "Re: Sunny in Rome"]


def test_the_nodes_can_be_wired_by_hand(remembering):
    class State(MessagesState):
        session_id: str
        memory_report: dict
        memory_context: Annotated[object, UntrackedValue]

    def answer(state):
        assert len(state["memory_context"].history) == 2
        return {"messages": [HumanMessage("Critique"), plain(model).invoke(state["messages"])]}

    model = StandInModel()
    steps = [("recall", MemoryRecall(remembering)), ("answer", answer), ("store", MemoryStore(remembering))]
    result = StateGraph(State).add_sequence(steps).add_edge(START, "recall").compile().invoke(ask("One"))
    assert texts(model.prompts[0]) == ["Earlier", "Indeed", "One"]
    assert texts(result["messages"]) == ["One", "Critique", "Re: One"]
    assert texts(remembering.history("s"))[2:] == ["One", "Re: One"]
    assert result["memory_report"]["stored"] and len(result["memory_report"]["history"]) == 2


def test_an_answer_from_the_node_cache_is_stored():
    builder = StateGraph(Rag).add_node("answer", lambda state: {"answer": "A"}, cache_policy=CachePolicy())
    chat = with_memory(builder.add_edge(START, "answer").compile(cache=InMemoryCache()), SimpleMemory(), **RAG_KEYS)
    for name in ("first", "second"):
        chat.invoke({"question": "Q", "session_id": name})
    assert texts(chat.memory.history("second")) == ["Q", "A"]


def test_wrapping_again_keeps_the_config_and_the_name():
    chat = with_memory(react()[1], SimpleMemory(), name="mine").with_config(configurable={"user_id": "u"})
    chat = with_memory(chat, SimpleMemory())
    chat.invoke(ask("Hello"))
    assert (chat.name, chat.memory.sessions()[0].user_id) == ("mine", "u")
