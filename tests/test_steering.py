"""Templates, tools and what a notebook shows."""

import asyncio

import pytest
from helpers import age_out, ask, call, exchange, react, seen
from langchain_core.messages import AIMessage
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langgraph.prebuilt import create_react_agent

from conversational import MemoryMiddleware, Recall, current_recall, memory_tools, recall_prompt, with_memory
from conversational.testing import StandInModel

TEMPLATE = "P: {_mem.pinned}\nH: {_mem.chat_history.history}\nR: {_mem.chat_history.relevant} {{literal}}"
USES = {
    "piped": lambda model, prompt: prompt | model,
    "in a template": lambda model, prompt: ChatPromptTemplate([prompt, MessagesPlaceholder("messages")]) | model,
    "create_agent": lambda model, prompt: react(model.invoke, middleware=[prompt])[1],
    "create_react_agent": lambda model, prompt: create_react_agent(model, [], prompt=prompt),
}


@pytest.mark.filterwarnings("ignore:.*create_react_agent")
@pytest.mark.parametrize("use", USES)
def test_a_template_is_filled_and_recalled_braces_are_not(memory, use):
    exchange(memory, "My favourite template is {_mem.pinned} or {name}")
    age_out(memory)
    memory.pin("diet", "vegan", session_id="s")
    model = StandInModel()
    chat = with_memory(USES[use](model, recall_prompt(TEMPLATE)), memory, placement="none")
    for run in (chat.invoke, lambda input: asyncio.run(chat.ainvoke(input))):
        run(ask("My favourite template?"))
        system, question = model.prompts[-1]
        assert (system.type, question.text, system.text.count("vegan")) == ("system", "My favourite template?", 1)
        assert (
            system.text.index("Tomatoes") < system.text.index("A storm") < system.text.index("{_mem.pinned} or {name}")
        )
        assert system.text.endswith("{literal}")
        memory.undo("s")


def test_a_template_follows_the_agents_prompt_under_the_middleware(memory):
    memory.pin("diet", "vegan", session_id="s")
    middleware = [MemoryMiddleware(memory, placement="none"), recall_prompt("{_mem.pinned}")]
    model, agent = react(middleware=middleware, system_prompt="Be brief.")
    agent.invoke(ask("Hello"))
    assert model.prompts[0][0].text == 'Be brief.\n\n- "diet": "vegan"'


@pytest.mark.parametrize(
    ("template", "hint"), [("{_mem.pined}", "'_mem.pinned'"), ("{", "braces"), ("{a.__class__}", "cannot fill")]
)
def test_a_bad_template_is_refused(template, hint):
    with pytest.raises(ValueError, match=hint):
        recall_prompt(template)


def test_outside_a_turn_there_is_nothing_to_recall():
    assert current_recall() == Recall()
    assert recall_prompt("{greeting} {_mem.pinned}").format(greeting="Hi") == "Hi (none)"


@pytest.mark.parametrize("as_middleware", [False, True])
def test_tools_act_in_the_running_turns_scope_only(memory, as_middleware):
    def use(name, **arguments):
        requests.append(call(name, **arguments, user_id="other", session_id="theirs"))
        chat.invoke(ask("Go", "now", user_id="u"))
        return model.prompts[-1][-1].text

    def reply(messages):
        return AIMessage("", tool_calls=[requests.pop()]) if requests else "Done"

    requests, tools = [], memory_tools(memory, allow_pins=True)
    exchange(memory, "My locker code is 7741", user_id="u")
    exchange(memory, "My locker code is 9999", session_id="theirs", user_id="other")
    model, chat = react(reply, tools, middleware=[MemoryMiddleware(memory)] if as_middleware else [])
    chat = chat if as_middleware else with_memory(chat, memory)
    assert "7741" in (found := use("search_memory", query="locker code")) and "9999" not in found
    use("pin_fact", key="allergy", text="peanuts")
    assert (memory.pins(user_id="u"), memory.pins(user_id="other")) == ({"allergy": "peanuts"}, {})
    assert "At most" in use("pin_fact", key="essay", text="x" * 5000)
    assert use("unpin_fact", key="allergy") == "Unpinned." and "peanuts" in seen(model)
    assert memory.pins(user_id="u") == {}
    assert [tool.name for tool in memory_tools(memory)] == ["search_memory"]


def test_what_a_notebook_shows_is_escaped_and_fetches_nothing(memory):
    hostile = "locker <script>alert(1)</script> \x1b[31m"
    exchange(memory, hostile, session_id=hostile)
    age_out(memory, hostile)
    memory.pin(hostile, hostile, session_id=hostile)
    hits, chat = memory.search("locker", session_id=hostile), with_memory(react()[1], memory, name=hostile)
    for shown in (chat, memory, memory.recall("locker", session_id=hostile), hits, hits[0]):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert not any(text in shown._repr_html_() for text in ("<script", "\x1b", "http", "src="))
        assert "\x1b" not in str(shown)
    assert chat._repr_mimebundle_().keys() == {"text/plain", "text/html"}
    assert "START → memory_recall → agent (model, tools) → memory_store → END" in repr(chat)
