"""A chat model, a chain or a function as a graph of one node, which takes and returns `{"messages": [...]}`."""

from __future__ import annotations

import asyncio
import contextvars
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, get_origin

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Command
from pydantic import BaseModel

from conversational.errors import InvalidInputError
from conversational.graph.turn import running_turn
from conversational.graph.wrap.langgraph_private import Graph, RunnableCallable, coerce_to_runnable, merge_configs
from conversational.messages import as_message, text_of, wording
from conversational.options import Options


def _merge(state: dict[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**state, **update}
    if "messages" in update:
        held = state.get("messages", [])
        merged["messages"] = add_messages(held, _without_copy(held, update["messages"]))
    return merged


def _without_copy(held: list[BaseMessage], returned: Any) -> Any:
    """A function may return the whole transcript and its reply in a form that has lost the ids."""
    if not isinstance(returned, list) or len(returned) < len(held):
        return returned
    copies = zip(held, map(as_message, returned), strict=False)
    is_copy = all(new and new.id != old.id and wording(new) == wording(old) for old, new in copies)
    return returned[len(held) :] if is_copy else returned


def as_text(answer: Any) -> str:
    if isinstance(answer, BaseMessage):
        return text_of(answer)
    if isinstance(answer, BaseModel):
        return answer.model_dump_json()
    return str(answer) if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)


class _LastReply(BaseCallbackHandler):
    run_inline = True
    message: BaseMessage | None = None

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        self.message = getattr(response.generations[0][0], "message", None) if any(response.generations) else None


class _Call:
    def __init__(self, agent: Any, options: Options) -> None:
        self._runnable: Runnable[Any, Any] = coerce_to_runnable(agent, name=None, trace=True)
        self._output_key = options.output_key
        self._takes_list = isinstance(agent, Runnable) and _takes_list(agent)
        first: Any = getattr(agent, "first", None)
        # `recall_prompt`, which is middleware too, adds the messages by itself.
        is_prompt = isinstance(first, BasePromptTemplate) and not hasattr(first, "wrap_model_call")
        if is_prompt and not options.input_key and "messages" not in first.input_variables + first.optional_variables:
            raise InvalidInputError(
                "This chain's prompt has no `messages`. Add MessagesPlaceholder('messages') to it, "
                "or name its variables with input_key, output_key and history_key."
            )

    def _arguments(self, state: dict[str, Any], config: RunnableConfig, last: _LastReply) -> tuple[Any, RunnableConfig]:
        ids = vars(turn.ids) if (turn := running_turn()) else {}
        return state["messages"] if self._takes_list else ids | state, merge_configs(config, {"callbacks": [last]})

    def run(self, state: dict[str, Any], config: RunnableConfig) -> Any:
        if isinstance(self._runnable, RunnableCallable) and self._runnable.func is None:
            # An async function in a sync call. This thread may have a loop running, as in a notebook.
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(contextvars.copy_context().run, asyncio.run, self.arun(state, config)).result()
        last = _LastReply()
        return self._update(self._runnable.invoke(*self._arguments(state, config, last)), last)

    async def arun(self, state: dict[str, Any], config: RunnableConfig) -> Any:
        last = _LastReply()
        return self._update(await self._runnable.ainvoke(*self._arguments(state, config, last)), last)

    def _update(self, output: Any, last: _LastReply) -> Any:
        key = self._output_key or "messages"
        if output is None or isinstance(output, Command):
            return output
        if isinstance(output, Mapping) and key in output:
            return {name: value for name, value in output.items() if name not in ("session_id", "user_id")}
        if self._output_key:
            return {key: output}
        if isinstance(output, BaseMessage):
            return {key: [output]}
        if (
            isinstance(output, list)
            and output
            and all(not isinstance(item, str) and as_message(item) for item in output)
        ):
            return {key: output}
        text = as_text(output)
        # Under the id of the model's own message, an answer that was streamed as tokens is not streamed again.
        streamed = last.message if last.message and text.strip() == text_of(last.message).strip() else None
        update = {key: [AIMessage(text, id=streamed.id if streamed else None)]}
        return update if isinstance(output, str) else {**update, "structured_response": output}


def _takes_list(runnable: Runnable[Any, Any]) -> bool:
    """Models, and what is built on them with `bind`, `with_retry` or `|`, declare that they take a prompt."""
    try:
        declared = runnable.InputType
    except TypeError:
        return False
    return "PromptValue" in str(declared) or get_origin(declared) is list


def as_graph(agent: Any, options: Options) -> Graph:
    call = _Call(agent, options)
    state: Any = Annotated[dict, _merge]
    builder = StateGraph(state)
    builder.add_node("agent", RunnableCallable(call.run, call.arun, name="agent", trace=False), input_schema=state)
    builder.add_edge(START, "agent")
    return builder.compile()
