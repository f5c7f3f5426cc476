"""What notes cost, how they fail, and what they may change in a prompt. The model is `test_notes`'s stand-in."""

import io
import json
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
from langchain_core.output_parsers import StrOutputParser
from test_notes import facts, is_linking, noted, prompt_for, take_notes, tell, writings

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


@pytest.mark.parametrize(
    "wrap",
    [lambda model: model, lambda model: model.with_retry(), lambda model: model | StrOutputParser()],
    ids=["plain", "wrapped", "chained"],
)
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


@pytest.mark.parametrize("restored", [0, 1, 2])
@pytest.mark.parametrize("erased", [0, 1, 2])
def test_erasure_reaches_notes_that_were_restored_from_a_dump(restored, erased):
    _, memory = noted()
    said = ["Leeds", "lupus", "Rex"]
    ids = [tell(memory, f"My thing{n} is {word}", 5, "s").messages[0].id for n, word in enumerate(said)]
    memory.flush(), memory.dump(file := io.StringIO())
    plain = VectorMemory(embedder=None)
    plain.load(io.StringIO(file.getvalue())), plain.forget(session_id="s", message_id=ids[restored])
    assert plain.load(io.StringIO(file.getvalue())) == 1 and len(facts(plain)) == 3
    plain.forget(session_id="s", message_id=ids[erased])
    assert said[erased] not in str(plain._log.read_notes("s"))


def test_a_credential_that_another_session_repeats_is_not_sent():
    model, memory = noted()
    tell(memory, "My wifi password is trout9lake", 5)
    exchange(memory, "What do I type on the TV?", "Type trout9lake there.", user_id="u")
    assert memory.flush() and "Type [secret] there" in str(model.prompts) and "trout9lake" not in str(model.prompts)


@pytest.mark.parametrize(
    ("said", "fact", "rest"),
    [
        ("I am allergic to peanuts and shellfish.", "Allergic to peanuts", "shellfish"),
        ("I live in Leeds with my wife Maria.", "Lives in Leeds", "Maria"),
        ("I work as a nurse and I have two sons.", "Works as a nurse", "two sons"),
    ],
)
def test_a_fact_that_says_less_does_not_take_a_quotations_place(said, fact, rest):
    _, memory = noted(reply=lambda messages: json.dumps({"facts": [fact]}))
    tell(memory, said, 5), tell(memory, "How do I fold a sheet?", 2)
    assert memory.flush() and facts(memory) == [fact] and rest in prompt_for(memory, "Suggest a dinner")


def test_a_sitting_that_always_breaks_the_server_stops_no_others(caplog):
    class ServerError(Exception):
        status_code = 500

    def answer(messages):
        if "Grim" in messages[-1].text:
            raise ServerError
        return take_notes(messages)

    _, memory = noted(reply=answer)
    tell(memory, "My story is Grim", 9), tell(memory, "My pet is Rex", 8)
    assert any(memory.flush() for _ in range(10)) and facts(memory) == ["pet: Rex"] and "set aside" in caplog.text


def test_what_was_never_true_stays_so_when_it_is_noted_again():
    _, memory = noted()
    first = tell(memory, "My home is Leeds", 30)
    tell(memory, "My home is actually Bristol", 20), tell(memory, "My home is York", 10), memory.flush()
    memory.edit(first.messages[1].id, "Fine.", session_id="u30")
    assert memory.flush() and "Leeds" not in prompt_for(memory, "Where was my home before?")


def test_a_long_linking_and_a_turn_of_many_replies_are_split():
    def answer(messages):
        if messages[-1].text.count("\n") >= (4 if is_linking(messages) else 12):
            raise ValueError("context length exceeded")
        return take_notes(messages)

    _, memory = noted(reply=answer)
    for day, text in enumerate(
        ["home is York", "pet is Tom", "car is red", "home is Leeds", "pet is Rex", "car is blue"]
    ):
        tell(memory, f"My {text}", day + 1)
    memory.add(["My job is baker", *[("assistant", f"Step {n}") for n in range(20)]], session_id="s", user_id="u")
    assert memory.flush() and sorted(facts(memory)) == ["car: red", "home: York", "job: baker", "pet: Tom"]


def test_an_imported_history_is_not_noted_unasked():
    old = SimpleMemory()
    for day in range(100, 30, -1):
        tell(old, f"My thing{day} is here", day, "old")
    old.dump(file := io.StringIO())
    model, memory = noted()
    exchange(memory, "Hello", session_id="live", user_id="u"), memory.load(io.StringIO(file.getvalue()))
    exchange(memory, "Hello again", session_id="old", user_id="u")
    assert memory.flush() and len(writings(model)) == 2


def test_a_fact_that_no_message_resembles_and_that_cites_none_is_dropped(caplog):
    _, memory = noted(reply=lambda messages: '{"facts": [{"text": "Is vegan", "always": true}]}')
    tell(memory, "What time is it?", 5)
    assert memory.flush() and facts(memory) == [] and "no source" in caplog.text
