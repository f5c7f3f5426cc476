"""What notes cost, how they fail, and what they may change in a prompt. The model is `test_notes`'s stand-in."""

import io
import threading
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from helpers import WordHash, ask, call, exchange
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.globals import set_llm_cache
from langchain_core.messages import AIMessage
from test_notes import facts, noted, prompt_for, take_notes, tell, writings

from conversational import InvalidInputError, SimpleMemory, VectorMemory, with_memory
from conversational.backends.sqlite import SQLiteBackend
from conversational.testing import StandInModel


def test_an_edit_or_a_forget_costs_at_most_four_calls_in_a_long_history():
    model, memory = noted()
    turns = [exchange(memory, f"My thing{number % 300} is v{number}", "Nice.", user_id="u") for number in range(1000)]
    assert memory.flush() and len(writings(model)) == 100
    for turn in (turns[3], turns[9], turns[500]):
        for erase in (
            lambda name: memory.edit(name, "Fine.", session_id="s"),
            lambda name: memory.forget(session_id="s", message_id=name),
        ):
            model.prompts.clear(), erase(turn.messages[1].id)
            assert memory.flush() and 0 < len(model.prompts) <= 4 and len(facts(memory, replaced=True)) == 1000
    assert len(facts(memory)) == 300


def test_steady_turns_cost_no_more_under_max_messages():
    calls = []
    for limit in (None, 60):
        model, memory = noted(max_messages=limit)
        for number in range(100):
            exchange(memory, f"My thing{number} is here", user_id="u")
            assert number % 10 != 9 or memory.flush()
        calls.append(len(writings(model)))
    assert calls == [10, 10] and "thing69: here" not in facts(memory) and "thing99: here" in facts(memory)
    assert len(memory._log.read_notes("s")) <= 4


def test_noting_reads_in_proportion_and_an_idle_flush_reads_no_message(db, monkeypatch):
    read, method = [], SQLiteBackend._records
    monkeypatch.setattr(SQLiteBackend, "_records", lambda *given: read.extend(found := method(*given)) or found)
    with SimpleMemory(db) as old:
        old.add(
            [pair for n in range(1000) for pair in (("user", f"My thing{n} is here"), ("assistant", "OK"))],
            session_id="s",
        )
    with noted(db)[1] as memory:
        assert memory.take_notes() == 100 and len(read) < 8 * 2000
    read.clear()
    with noted(db)[1] as memory:
        assert memory.flush() and not read


def test_taking_one_sessions_notes_sends_no_other(db):
    with SimpleMemory(db) as old:
        tell(old, "My boss is Kim", 3, "work"), tell(old, "My illness is secret", 2, "private")
    model, memory = noted(db)
    assert memory.take_notes(session_id="work") == 1 and "illness" not in str(model.prompts)


@pytest.mark.parametrize("error", [ValueError("content_filter"), RuntimeError("no")])
def test_sittings_that_always_fail_are_set_aside_and_stop_no_others(db, error, caplog):
    def answer(messages):
        if "Grim" in messages[-1].text and not is_mended:
            raise error
        return take_notes(messages)

    is_mended, (model, memory) = False, noted(db, answer)
    for day in (9, 8, 7):
        tell(memory, f"My story{day} is Grim", day)
    tell(memory, "My pet is Rex", 5)
    memory.flush()
    assert facts(memory) == ["pet: Rex"] and "set aside" in caplog.text and "Grim" not in caplog.text
    model.prompts.clear(), tell(memory, "My car is red", 4)
    assert memory.flush() and len(facts(memory)) == 2 and "Grim" not in str(model.prompts)
    is_mended = True
    assert memory.take_notes() == 3 and len(facts(memory)) == 5


def test_one_slow_call_holds_up_no_other_user():
    release, done = threading.Event(), threading.Event()

    def answer(messages):
        release.wait(60) if "slow" in messages[-1].text else done.set()
        return take_notes(messages)

    _, memory = noted(reply=answer)
    tell(memory, "My model is slow", 3, user_id="a"), tell(memory, "My pet is Rex", 3, user_id="b")
    assert done.wait(30) and not release.is_set()
    release.set()


def test_repeats_are_one_note_and_go_together():
    model, memory = noted()
    turns = [tell(memory, "My home is Ghent", day) for day in (30, 20, 10)]
    assert memory.flush() and len(model.prompts) == 3
    [note] = [note for note in memory.notes(user_id="u", replaced=True) if note.kind == "fact"]
    assert len(note.sources) == 3 and prompt_for(memory, "Where is my home?").count("home: Ghent") == 1
    memory.forget(turn_id=turns[1].id)
    assert facts(memory) == ["home: Ghent"]
    memory.forget(note_id=note.id, user_id="u")
    assert facts(memory) == []


def test_what_was_never_true_is_not_shown_as_past():
    _, memory = noted()
    tell(memory, "My son is fourteen", 30), tell(memory, "My son is actually four", 20), tell(memory, "Hello there", 1)
    assert memory.flush() and facts(memory) == ["son: actually four"]
    assert "fourteen" not in prompt_for(memory, "How old was my son before?")


def test_a_fact_that_always_holds_is_in_every_prompt():
    _, memory = noted(embedder="local")
    tell(memory, "My rule is metric", 90)
    for day in range(80, 0, -1):
        tell(memory, f"My hobby{day} is collecting{day}", day)
    assert memory.flush()
    assert all(
        "metric" in prompt_for(memory, question, max_context_tokens=400) for question in ("Write a haiku", "My hobby7?")
    )


def test_forgetting_one_fact_spares_another_of_the_same_message():
    _, memory = noted()
    other = tell(memory, "My home is Ghent. My allergy is shellfish.", 30).messages[1]
    memory.flush()
    memory.forget(note_id=memory.notes(user_id="u")[0].id, user_id="u")
    memory.edit(other.id, "I see.", session_id="u30")
    assert memory.flush() and facts(memory) == ["allergy: shellfish"]


@pytest.mark.parametrize(
    "reply",
    [
        '{"facts": ["Allergic to shellfish"]}',
        '{"facts": [{"text": "Allergic to shellfish", "sources": 1}], "summary": null}',
        "Here: {'facts': [{'text': 'Allergic to shellfish', 'sources': ['1'],},], 'summary': ''}",
        '<thought>{"facts": ["A draft"]}</thought>{"facts": ["Allergic to shellfish"]}',
        '[THINK]{"facts": ["A draft"]}[/THINK]{"facts": ["Allergic to shellfish"]}',
        'Perhaps `{"facts": ["A draft"]}`?</think>{"facts": ["Allergic to shellfish"]}',
        AIMessage([{"type": "text", "text": '{"facts": ["Allergic to shell'}, {"type": "text", "text": 'fish"]}'}]),
    ],
)
def test_a_reply_is_read_as_models_really_write_it(reply):
    _, memory = noted(reply=lambda messages: reply)
    tell(memory, "I am allergic to shellfish.", 3)
    assert memory.flush() and facts(memory) == ["Allergic to shellfish"]


def test_a_reply_that_is_split_within_a_word_is_stored_whole():
    memory = SimpleMemory()
    memory.add([AIMessage([{"type": "text", "text": "Shell"}, {"type": "text", "text": "fish"}])], session_id="s")
    assert memory.browse(session_id="s")[0].excerpt == "Shellfish"


SAID = [
    "My home is Leeds",
    "My home is Ghent",
    "I am allergic to shellfish.",
    "My pet is Rex. I never eat meat.",
    "Fix this bug",
    "I work nights at the bakery.",
]


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(SAID), min_size=1, max_size=8),
    st.sampled_from([120, 200, 1250]),
    st.sampled_from(["Suggest dinner", "Where is my home?", "Where were we?"]),
)
def test_with_notes_a_prompt_lacks_only_what_a_note_stands_for(said, tokens, question):
    recalls = []
    for memory in (VectorMemory(embedder=None), noted()[1]):
        for number, text in enumerate(said):
            tell(memory, text, 30 - number)
        memory.flush()
        recalls.append(memory.recall(question, session_id="new", user_id="u", profile=tokens, long_term_messages=0))
    plain, with_notes = ([(hit.reason, hit.excerpt) for hit in recall.profile] for recall in recalls)
    assert recalls[1].tokens <= tokens
    for reason, text in set(plain) - set(with_notes):
        assert reason == "statement" and any(
            text.startswith(f"My {note.partition(':')[0]} is") for _, note in with_notes
        )
        assert "meat" not in text


def test_the_request_has_the_applications_instructions_the_local_date_and_actions():
    def refund(order: str) -> str:
        """Refund an order."""
        return "RF-90417"

    model, memory = noted(notes_instructions="Write in Dutch.")
    agent = create_agent(
        StandInModel(
            reply=lambda m: "Done" if m[-1].type == "tool" else AIMessage("", tool_calls=[call("refund", order="A")])
        ),
        [refund],
    )
    zone = "Pacific/Kiritimati" if datetime.now(UTC).hour >= 11 else "Pacific/Pago_Pago"
    with_memory(agent, memory, timezone=zone, remember_tools=True).invoke(ask("Refund it"))
    memory.flush()
    said_at = memory.browse(session_id="s")[0].at.astimezone(ZoneInfo(zone))
    assert "Write in Dutch." in model.prompts[0][0].text and "RF-90417" in writings(model)[0]
    assert f"{said_at:%Y-%m-%d}] user" in writings(model)[0]
    with pytest.raises(InvalidInputError, match="notes="):
        VectorMemory(embedder=None, notes_instructions="Write in Dutch.")


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model.with_retry()], ids=["plain", "wrapped"])
def test_no_cache_sees_the_calls(wrap):
    set_llm_cache(cache := InMemoryCache())
    try:
        memory = VectorMemory(embedder=None, notes=wrap(StandInModel(reply=take_notes)))
        tell(memory, "My home is Leeds", 3)
        assert memory.flush() and facts(memory) and not cache._cache
    finally:
        set_llm_cache(None)


def test_notes_get_vectors_after_a_load_and_a_reindex(db):
    _, source = noted()
    tell(source, "My home is Leeds", 3), source.flush(), source.dump(file := io.StringIO())
    for embedder in (WordHash(), WordHash(32)):
        with VectorMemory(db, embedder=embedder, related_cosine=0.3) as memory:
            memory.load(io.StringIO(file.getvalue())) if embedder.size == 64 else memory.reindex()
            assert "home: Leeds" in embedder.texts
            assert (
                max(
                    hit.similarity
                    for hit in memory.recall("home: Leeds", session_id="n", user_id="u", profile=True).profile
                )
                > 0.9
            )
