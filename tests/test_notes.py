"""Notes. The model is a stand-in that follows a few rules, and copies whatever it is shown."""

import codecs
import io
import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import combinations

import pytest
from helpers import ROOT, ask, exchange, python, react, seen, thread
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver

from conversational import InvalidInputError, SimpleMemory, VectorMemory, with_memory
from conversational.testing import StandInModel
from examples.own_backend import JsonFileBackend

NOW = datetime.now(UTC)


def take_notes(messages):
    """Of "My X is Y" it notes "X: Y", which a later fact on X changes. The summary copies all that it is shown."""
    lines = [line.partition(' "') for line in messages[-1].text.splitlines()]
    quoted = [(head.split(), json.loads(f'"{rest}')) for head, _, rest in lines if rest]
    if is_linking(messages):
        facts = [(int(head[0].rstrip("*")), text.partition(":")[0], text) for head, text in quoted]
        pairs = [(old, new) for old, new in combinations(facts, 2) if old[1] == new[1]]
        relation = lambda new: "corrected" if "actually" in new[2] else "changed"  # noqa: E731
        return json.dumps(
            {"links": [{"earlier": old[0], "later": new[0], "relation": relation(new)} for old, new in pairs]}
        )
    facts = []
    for head, text in quoted:
        for told in (
            re.finditer(r"My (\w+) is ((?:actually )?\w+)", text) if head[0].isdigit() and head[-1] == "user:" else ()
        ):
            facts.append({"text": f"{told[1]}: {told[2]}", "sources": [int(head[0])], "always": told[1] == "rule"})
    summary = " ".join(text for head, text in quoted if head[-1] == "user:")
    return f"```json\n{json.dumps({'facts': facts, 'summary': f'SUMMARY {summary[-300:]}'})}\n```"


def is_linking(messages):
    return '"links"' in messages[0].text


def writings(model):
    return [prompt[-1].text for prompt in model.prompts if not is_linking(prompt)]


def noted(location=None, reply=take_notes, **settings):
    model = StandInModel(reply=reply)
    return model, VectorMemory(location, **{"embedder": None} | settings, notes=model)


def tell(memory, text, days_ago, session_id=None, user_id="u", **more):
    at = NOW - timedelta(days=days_ago)
    return exchange(memory, text, session_id=session_id or f"{user_id}{days_ago}", user_id=user_id, at=at, **more)


def facts(memory, **more):
    return [note.text for note in memory.notes(**{"user_id": "u"} | more) if note.kind == "fact"]


def prompt_for(memory, question, **options):
    model, agent = react()
    with_memory(agent, memory, profile=True, store=False, long_term_messages=0, **options).invoke(
        ask(question, "new", user_id="u")
    )
    return seen(model)


def test_a_fact_names_its_source_and_replaces_an_older_one(location):
    _, memory = noted(location, embedder="local")
    with memory:
        first = tell(memory, "My home is Leeds", 30)
        tell(memory, "My home is Bristol", 20)
        tell(memory, "How do I descale a kettle?", 10)
        assert memory.flush() and facts(memory) == ["home: Bristol"]
        old, new = (note for note in memory.notes(user_id="u", replaced=True) if note.kind == "fact")
        assert (old.replaced_by, old.sources, old.at) == (new.id, [("u30", first.messages[0].id)], first.at)
        assert facts(memory, session_id="u30") == [] and "Bristol" in memory.notes(user_id="u")._repr_html_()

        tell(memory, "I'm allergic to quince.", 0, "today")
        tell(memory, "How do I fold a sheet?", 0, "today")
        prompt = prompt_for(memory, "Which town is home, and what can I eat?")
        assert "home: Bristol" in prompt and "quince" in prompt and "Leeds" not in prompt and "My home is" not in prompt
        assert '"home: Leeds" (no longer so)' in prompt_for(memory, "Where was my home before?")


def test_work_is_batched_bounded_and_one_user_a_call():
    model, memory = noted()
    for number in range(100):
        for user in ("ann", "ben"):
            exchange(
                memory,
                f"My thing{number} is {user} " + "lorem " * (50_000 if number == 5 else 1),
                session_id=user,
                user_id=user,
            )
    assert memory.flush() and len(writings(model)) == 20 and len(model.prompts) <= 28
    prompts = [prompt[-1].text for prompt in model.prompts]
    assert max(map(len, prompts)) < 12_000 and not any("ann" in text and "ben" in text for text in prompts)
    summaries = [note for note in memory.notes(user_id="ann") if note.kind == "summary"]
    assert [len(summary.sources) for summary in summaries] == [20] * 10 and len(facts(memory, user_id="ann")) == 100


def test_a_turn_neither_waits_for_the_model_nor_shows_it():
    called, release, ended = threading.Event(), threading.Event(), []
    _, memory = noted(reply=lambda messages: (called.set(), ended.append(release.wait(120)), take_notes(messages))[2])
    chat, collector = with_memory(react()[1], memory, profile=True), RunCollectorCallbackHandler()
    for number in range(12):
        tokens = chat.stream(
            ask(f"My pet{number} is Rex", user_id="u"), {"callbacks": [collector]}, stream_mode="messages"
        )
        assert "SUMMARY" not in str(list(tokens)) and (number != 9 or called.wait(30))
    assert not ended and len(collector.traced_runs) == 12
    release.set()
    assert memory.flush() and len(facts(memory)) == 12 and "keep an assistant's notes" not in str(collector.traced_runs)


@pytest.mark.parametrize(
    "reply", ["Secret prose", '{"facts": "Secret"}', '{"facts": [], "summary": 5}', "{" * 5000, None], ids=range(5)
)
def test_a_model_that_fails_or_talks_nonsense_is_reported_and_tried_again(reply, caplog):
    def answer(messages):
        if is_mended:
            return take_notes(messages)
        return reply or {}["Secret"]

    is_mended, (_, memory) = False, noted(reply=answer)
    tell(memory, "My home is Secret", 3)
    assert memory.flush() is False and memory.notes(user_id="u") == []
    assert "Notes were not taken" in caplog.text and "Secret" not in caplog.text
    is_mended = True
    assert memory.flush() and facts(memory) == ["home: Secret"]


def test_a_fact_with_no_source_among_the_users_messages_is_dropped():
    sources = {"kept": [1, 2], "invented": [1, 9], "a guess": [2], "none": [], "x" * 400: [1]}
    reply = {"facts": [*({"text": text, "sources": cited} for text, cited in sources.items()), 5], "summary": ""}
    model, memory = noted(reply=lambda messages: json.dumps(reply))
    tool = {"role": "tool", "content": "TOOL OUTPUT", "tool_call_id": "1"}
    memory.add([("user", "Hello"), tool, ("assistant", "Hi")], session_id="s", user_id="u")
    assert memory.flush() and facts(memory) == ["kept"] and "TOOL OUTPUT" not in seen(model)


@pytest.mark.parametrize("how", ["forget", "edit", "trim", "without a model"])
def test_erasing_a_message_erases_every_note_that_could_hold_it(db, how):
    _, memory = noted(db, max_messages=4)
    tell(memory, "My home is Leeds", 30)
    secret = tell(memory, "My home is Zanzibar", 20).messages[0]
    tell(memory, "My pet is Rex", 20)
    memory.flush()
    if how == "edit":
        memory.edit(secret.id, "Nothing much", session_id="u20")
    elif how == "trim":
        tell(memory, "Hello", 20)
        memory.forget(session_id="nothing")  # Trimming leaves the journal to the next erasure.
    else:
        (SimpleMemory(db) if how == "without a model" else memory).forget(user_id="u", message_id=secret.id)
    assert not any(b"Zanzibar" in file.read_bytes() for file in db.parent.iterdir())
    assert memory.flush() and facts(memory) == ["home: Leeds", "pet: Rex"][: 1 if how == "trim" else 2]


def test_a_fact_that_is_noted_again_does_not_become_current_again():
    _, memory = noted()
    tell(memory, "My home is Leeds", 30)
    other = tell(memory, "Hello", 30)
    tell(memory, "My home is Bristol", 20)
    memory.flush()
    memory.forget(turn_id=other.id)
    assert memory.flush() and facts(memory) == ["home: Bristol"] and len(facts(memory, replaced=True)) == 2


@pytest.mark.parametrize("erased", ["its own message", "its context"])
def test_a_note_that_is_being_written_is_erased_too(location, erased):
    def answer(messages):
        if "Leeds" in messages[-1].text and not forgotten:
            forgotten.append(SimpleMemory(location).forget(turn_id=(first if "context" in erased else second).id))
        return take_notes(messages)

    forgotten, (_, memory) = [], noted(location, answer)
    with memory:
        first = tell(memory, "My pet is Rex", 30)
        assert memory.flush()
        with SimpleMemory(location) as other:
            second = tell(other, "My home is Leeds", 30)
        assert memory.flush() and forgotten == [2]
        left = "My home is Leeds" if "context" in erased else "My pet is Rex"
        assert [note.text for note in memory.notes(user_id="u") if note.kind == "summary"] == [f"SUMMARY {left}"]


def test_a_note_that_is_forgotten_is_not_derived_again(db):
    _, memory = noted(db)
    tell(memory, "My home is Leeds", 30)
    other = tell(memory, "My pet is Rex", 30)
    memory.flush()
    home = memory.notes(user_id="u")[0]
    assert (memory.forget(note_id=home.id, user_id="v"), memory.forget(note_id=home.id, user_id="u")) == (0, 1)
    assert facts(memory) == ["pet: Rex"] and b"home: Leeds" not in db.read_bytes()
    memory.forget(turn_id=other.id)
    assert memory.flush() and facts(memory) == [] and memory.count("u30") == 2
    with pytest.raises(InvalidInputError, match="note_id"):
        memory.forget(note_id=home.id)


def test_two_workers_note_each_turn_once(location):
    workers = [noted(location) for _ in range(2)]
    for day in range(12, 0, -1):
        tell(workers[day % 2][1], f"My thing{day} is here", day)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda worker: worker[1].flush(), workers))
    assert sum(len(writings(model)) for model, _ in workers) == len(facts(workers[0][1])) == 12
    for _, memory in workers:
        memory.close()


def test_after_a_kill_another_process_goes_on(db):
    script = """
        import os, test_notes, conversational.memory.notes.noting
        conversational.memory.notes.noting.CLAIM_SECONDS = 0.5
        _, memory = test_notes.noted(sys.argv[1], lambda messages: os._exit(9))
        test_notes.tell(memory, "My home is Leeds", 3)
        memory.flush()
    """
    assert subprocess.run(python(script, db), cwd=ROOT).returncode == 9
    _, memory = noted(db)
    assert memory.flush() and facts(memory) == ["home: Leeds"]


def test_a_long_history_is_noted_only_when_that_is_asked_for(db, caplog):
    with SimpleMemory(db) as old:
        for day in range(60, 0, -1):
            tell(old, f"My thing{day} is here", day)
    (model, memory), progress = noted(db), []
    tell(memory, "My pet is Rex", 0)
    assert memory.flush() and facts(memory) == ["pet: Rex"] and caplog.text.count("take_notes") == 1
    assert memory.take_notes(dry_run=True) == 60 and len(writings(model)) == 1
    memory.take_notes(user_id="u", progress=lambda *pair: progress.append((*pair, len(writings(model)))))
    assert (progress[0], progress[-1], len(facts(memory))) == ((0, 60, 1), (60, 60, 61), 61)


def test_where_applies_to_notes():
    _, memory = noted()
    tell(memory, "My salary is 50000", 3, metadata={"agent": "hr"})
    tell(memory, "My size is large", 3, metadata={"agent": "sales"})
    memory.flush()
    prompt = prompt_for(memory, "What is my salary and my size?", where={"agent": "sales"})
    assert "size: large" in prompt and "50000" not in prompt


def test_an_abandoned_branch_takes_its_notes_along():
    _, memory = noted()
    chat = with_memory(react(checkpointer=InMemorySaver())[1], memory)
    chat.invoke(ask("My pet is Rex", user_id="u"), thread())
    before = chat.get_state(thread()).config
    chat.invoke(ask("My budget is 500", user_id="u"), thread())
    memory.flush()
    chat.invoke(ask("My limit is 900", user_id="u"), before)
    assert "500" not in prompt_for(memory, "My budget?")
    assert memory.flush() and facts(memory, replaced=True) == ["pet: Rex", "limit: 900"]


def test_summaries_serve_carrying_on_a_time_a_project_and_a_trimmed_thread():
    _, memory = noted()
    for text, days_ago in (("The shed needs a roof", 9), ("The shed has a door", 3), ("The tax form is late", 1)):
        tell(memory, text, days_ago)
    memory.flush()
    assert "SUMMARY The tax form" in prompt_for(memory, "Where did we leave off?")
    assert "SUMMARY The shed has" in prompt_for(memory, "What did we talk about 3 days ago?")
    assert prompt_for(memory, "Summarise the shed so far").count("SUMMARY The shed") == 2
    model, agent = react(checkpointer=InMemorySaver())
    chat = with_memory(agent, memory, profile=True, trim_thread=True, long_term_messages=0)
    for number in range(11):
        memory.flush() if number == 10 else None
        chat.invoke(ask(f"Step {number}?", user_id="u"), thread())
    assert "SUMMARY Step 0?" in seen(model)


def test_notes_are_exported_and_imported_with_their_ties(location):
    _, source = noted()
    tell(source, "My home is Leeds", 30)
    last = tell(source, "My home is Bristol", 20)
    source.flush()
    source.dump(whole := io.StringIO())
    source.dump(part := io.StringIO(), session_id="u20")
    assert "Leeds" not in part.getvalue()
    model, memory = noted(location)
    with memory:
        for _ in range(2):
            memory.load(io.StringIO(whole.getvalue()))
        assert memory.notes(user_id="u", replaced=True) == source.notes(user_id="u", replaced=True)
        assert memory.flush() and model.prompts == []
        memory.forget(turn_id=last.id)
        assert facts(memory) == ["home: Leeds"]


def test_what_cannot_keep_notes_is_refused(tmp_path):
    for location, notes, hint in (
        (None, 5, "chat model"),
        (None, "nobody:model", "provider"),
        (JsonFileBackend(tmp_path / "log"), StandInModel(), "write_note"),
    ):
        with pytest.raises(InvalidInputError, match=hint):
            VectorMemory(location, embedder=None, notes=notes)


def disguised(text):
    return codecs.encode(text, "rot13")


def copy_everything(messages):
    """Into a fact and the summary, and in a linking call into every field, in a form that shares no word with it."""
    copied = disguised(" ".join(re.findall(r"word\d+x|jbeq\d+k", messages[-1].text)))
    copied += f" {disguised(copied)}" * is_linking(messages)
    asked = re.findall(r"^(\d+) \[.*\] user:", messages[-1].text, re.MULTILINE)
    links = [{"earlier": 1, "later": 2, "relation": relation} for relation in (copied, "changed")]
    return json.dumps({"facts": [{"text": f"thing {copied}", "sources": asked[:1]}], "summary": copied, "links": links})


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(["tell", "tell", "tell", "flush", "forget", "edit"]), st.integers(1, 4)),
        min_size=6,
        max_size=16,
    )
)
def test_no_prompt_row_or_byte_holds_anything_of_a_forgotten_or_filtered_message(tmp_path_factory, steps):
    db = tmp_path_factory.mktemp("notes") / "m.db"
    (_, memory), told, forgotten = noted(db, copy_everything), [], []
    for number, (action, day) in enumerate([*steps, ("flush", 0), ("forget", 0), ("flush", 0)]):
        if action == "flush":
            assert memory.flush()
        elif action == "tell":
            agent = "hr" if number % 3 else "sales"
            told.append(
                (f"word{number}x", agent, tell(memory, f"It is word{number}x", day % 2 + 1, metadata={"agent": agent}))
            )
        elif told:
            word, _, turn = told.pop(day % len(told))
            ids = {"session_id": turn.session_id, "message_id": turn.messages[0].id}
            memory.forget(**ids) if action == "forget" else memory.edit(text="Nothing", **ids)
            forgotten.append(word)
        kept = str([memory._log.read_notes(session.session_id) for session in memory.sessions()]) + prompt_for(
            memory, "My thing?"
        )
        kept += subprocess.run(["cat", *db.parent.iterdir()], capture_output=True).stdout.decode("latin-1")
        assert not any(form in kept for word in forgotten for form in (word, disguised(word)))
        prompt = prompt_for(memory, "What was my thing before?", where={"agent": "sales"})
        assert not any(form in prompt for word, agent, _ in told if agent == "hr" for form in (word, disguised(word)))
    memory.close()
