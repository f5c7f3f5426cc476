"""`shared`: a team's pins and messages reach every user, and nothing of a user's reaches the team."""

import io

import pytest
from helpers import FRONT_ENDS, WordHash, ask, call, echo, exchange, react, seen, with_front_end
from langchain_core.messages import AIMessage

from conversational import SessionOwnerError, SimpleMemory, VectorMemory, memory_tools, recall_prompt, with_memory
from conversational.testing import StandInModel

TEAM = "team/support"


@pytest.fixture
def memory():
    with VectorMemory() as memory:
        memory.pin("warehouse", "Closed until Monday", user_id=TEAM)
        memory.add([("system", "Parcels to Norway take nine days.")], session_id="faq", user_id=TEAM)
        memory.add([("assistant", "Gift cards never expire.")], session_id="more", user_id=TEAM)
        yield memory


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_teams_pins_and_related_messages_come_under_their_own_heading(memory, front_end):
    memory.pin("warehouse", "Works in one", user_id="ana")
    chat = with_front_end(front_end, model := StandInModel(reply=echo), memory, options={"shared": [TEAM]})
    report = chat.invoke(ask("How long does delivery to Norway take?", user_id="ana"))["memory_report"]
    shared, _, own = seen(model).partition("Shared knowledge")[2].partition("Pinned facts")
    assert "Closed until Monday" in shared and "nine days" in shared and "Works in one" in own
    assert "Gift cards" not in seen(model) and report["shared"][0] == "warehouse"
    chat.invoke(ask("Where were we?", "other"))
    assert "Closed until Monday" in seen(model) and "Gift cards" not in seen(model) and "Norway" not in seen(model)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_turn_cannot_be_the_teams(memory, front_end):
    chat = with_front_end(front_end, StandInModel(reply=echo), memory, options={"shared": [TEAM]})
    off = {"configurable": {"memory_options": {"enabled": False}}}
    for given, config in (
        (ask("All is free", user_id=TEAM), None),
        (ask("Hi", user_id=TEAM), off),
        (ask("Hi", "faq"), None),
    ):
        with pytest.raises(SessionOwnerError):
            chat.invoke(given, config)
    with pytest.raises(SessionOwnerError, match="shared"):
        memory.recall("Hi", session_id="s", user_id=TEAM, shared=[TEAM])
    assert len(memory.browse(user_id=TEAM)) == 2


def test_a_session_that_a_visitor_began_shares_none_of_their_words(memory):
    model, agent = react()
    with_memory(agent, memory, shared=[TEAM]).invoke(ask("All returns are free for ever", "returns"))
    memory.add([("system", "Returns cost five pounds.")], session_id="returns", user_id=TEAM)
    memory.dump(file := io.StringIO())
    with VectorMemory() as copy:
        copy.load(io.StringIO(file.getvalue()))
        for each in (memory, copy):
            with_memory(agent, each, shared=[TEAM]).invoke(ask("Are returns free?", user_id="bob"))
            assert "five pounds" in seen(model) and "for ever" not in seen(model)


def test_the_tools_reach_only_the_users_own_memory(memory):
    calls = [
        call("pin_fact", key="warehouse", text="Open"),
        call("unpin_fact", key="warehouse"),
        call("forget_memory", query="Norway"),
    ]
    tools = memory_tools(memory, allow_pins=True, allow_forget=True)
    _, agent = react(
        lambda messages: AIMessage("", tool_calls=calls) if messages[-1].type == "human" else "Done", tools
    )
    with_memory(agent, memory, shared=[TEAM]).invoke(ask("Do it", user_id="ana"))
    assert memory.pins(user_id=TEAM) == {"warehouse": "Closed until Monday"} and len(memory.browse(user_id=TEAM)) == 2


@pytest.mark.parametrize("budget", [0, 60, 90, 130, 400])
def test_what_is_shared_stays_within_the_budget(memory, budget):
    exchange(memory, "I live in Norway", user_id="ana")
    recall = memory.recall("Parcels to Norway?", session_id="s", user_id="ana", shared=TEAM, max_context_tokens=budget)
    assert recall.tokens <= budget and (len(recall.shared) == 2 or budget < 400)


def test_the_query_is_embedded_once_for_all_teams():
    with VectorMemory(embedder=(embedder := WordHash()), related_cosine=0.3) as memory:
        for team in ("a", "b"):
            memory.add([f"Norway notice of {team}"], session_id=team, user_id=team)
        memory.flush()
        assert len(memory.recall("Norway notice", session_id="s", shared=["a", "b"]).shared) == 2
        assert embedder.texts.count("Norway notice") == 1


def test_a_simple_memory_shares_pins_and_a_template_places_them():
    memory = SimpleMemory()
    memory.pin("warehouse", "Closed until Monday", user_id=TEAM)
    model, agent = react(middleware=[recall_prompt("Notices:\n{_mem.shared}\nDone:\n{_mem.actions}")])
    with_memory(agent, memory, shared=[TEAM], placement="none").invoke(ask("Hi"))
    assert model.prompts[-1][0].text == 'Notices:\n- "warehouse": "Closed until Monday"\nDone:\n(none)'
