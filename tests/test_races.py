"""Calls that race: nothing is lost, nothing forgotten comes back, and nothing crosses between users."""

import json
import random
import runpy
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, WordHash, ask, exchange, python, react, texts

from conversational import SimpleMemory, VectorMemory, with_memory
from conversational.testing import StandInModel

USERS = ("ann", "ben")


@pytest.fixture(params=["in process", "sqlite", "postgres", "six methods"])
def any_memory(request, tmp_path):
    if request.param == "six methods":
        location = runpy.run_path(ROOT / "examples/own_backend.py")["JsonFileBackend"](tmp_path / "log.json")
    else:
        location = (
            None if request.param == "in process" else request.getfixturevalue(request.param.replace("sqlite", "db"))
        )
    with VectorMemory(location, embedder=None) as memory:
        yield memory


def at_once(*calls):
    together = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda work: (together.wait(30), work())[1], calls))


def test_four_undos_at_once_remove_four_turns(any_memory):
    for number in range(41):
        exchange(any_memory, f"Turn {number}", user_id="u")
    for _ in range(10):
        assert at_once(*[lambda: any_memory.undo("s")] * 4) == [2] * 4
    assert texts(any_memory.history("s")) == ["Turn 0", "Okay."]


def test_a_pin_that_races_with_forget_never_reaches_the_next_user(any_memory):
    for _ in range(40):
        exchange(any_memory, "Hello", user_id="u")
        at_once(
            lambda: any_memory.pin("k", "hers", session_id="s", user_id="u"), lambda: any_memory.forget(user_id="u")
        )
        any_memory.forget(user_id="u")
        assert any_memory.recall("Hello", session_id="s", user_id="v").pinned == []
        any_memory.forget(user_id="v")


@pytest.mark.parametrize(
    ("erased", "kept"),
    [
        ({"user_id": "u"}, []),
        ({"session_id": "old"}, ["My code?"]),
        ({"session_id": "other"}, ["My code?", "It is 7741"]),
    ],
)
def test_a_running_turn_does_not_store_what_was_forgotten_meanwhile(any_memory, erased, kept):
    exchange(any_memory, "My code is 7741", session_id="old", user_id="u")
    exchange(any_memory, "Unrelated", session_id="other", user_id="u")
    chat = with_memory(react(lambda _: any_memory.forget(**erased) and "It is 7741")[1], any_memory)
    report = chat.invoke(ask("My code?", user_id="u"))["memory_report"]
    assert texts(any_memory.history("s")) == kept
    assert (report["stored"], "forgotten" in str(report["errors"])) == (bool(kept), len(kept) < 2)


def test_trimming_meanwhile_costs_a_running_turn_nothing():
    memory = SimpleMemory(max_messages=4)
    for text in ("One", "Two"):
        exchange(memory, text)
    with_memory(react(lambda _: exchange(memory, "Three") and "Reply")[1], memory).invoke(ask("Four"))
    assert texts(memory.history("s")) == ["Three", "Okay.", "Four", "Reply"]


def race(location, seed, steps=30):
    """One process's three threads. Returns what each call did, with the times between which it ran."""

    def repeat_everything(messages):
        return " ".join(sorted({word for message in messages for word in tokens_in(message.text)}))

    def work(number):
        chance, events = random.Random(f"{seed}-{number}"), []
        for step in range(steps):
            user, action = chance.choice(USERS), chance.choices(*zip(*WEIGHTS.items(), strict=True))[0]
            token, kept = f"tok{user}{seed}x{number}x{step}z", f"{user}-kept"
            session, started, result = chance.choice((kept, f"{user}-undone")), time.time(), None
            if action == "add":
                memory.add([("user", token), ("assistant", token)], session_id=session, user_id=user)
            elif action == "pin":
                memory.pin(token, token, session_id=session, user_id=user)
            elif action == "turn":
                output = chat.invoke(ask(token, session, user_id=user))
                action, result = (
                    "turn" if output["memory_report"]["stored"] else "unstored",
                    output["messages"][-1].text,
                )
            elif action == "undo":
                memory.undo(f"{user}-undone")
            else:
                memory.forget(user_id=user)
            events.append([action, user, token, session == kept, started, time.time(), result])
        return events

    with VectorMemory(location, embedder=WordHash()) as memory, ThreadPoolExecutor(3) as pool:
        chat = with_memory(StandInModel(reply=repeat_everything), memory, profile=True)
        print(flush=True)
        sys.stdin.read()
        return [event for events in pool.map(work, range(3)) for event in events]


WEIGHTS = {"add": 6, "pin": 2, "turn": 6, "undo": 2, "forget": 0.5}


def tokens_in(text):
    """A long message may be cut in the middle of a token. The last letter tells a whole one from such a piece."""
    words = "".join(c if c.isalnum() else " " for c in text).split()
    return [word for word in words if word.startswith("tok") and word.endswith("z")]


def test_threads_and_processes_race(location):
    script = "import json, test_races; print(json.dumps(test_races.race(*sys.argv[1:])))"
    workers = [
        subprocess.Popen(python(script, location, seed), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for seed in (1, 2)
    ]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    events = [event for worker in workers for event in json.loads(worker.stdout.read())]
    assert [worker.wait(60) for worker in workers] == [0, 0]

    with SimpleMemory(location) as memory:
        for user in USERS:
            own = [event for event in events if event[1] == user]
            forgets = [(started, ended) for action, _, _, _, started, ended, _ in own if action == "forget"]
            written = {token: ended for _, _, token, _, _, ended, _ in own}
            pins = [pin for kind in ("kept", "undone") for pin in memory.pins(session_id=f"{user}-{kind}")]
            held = set(tokens_in(" ".join([*(hit.excerpt for hit in memory.browse(user_id=user, limit=999)), *pins])))
            assert held <= written.keys()
            assert not any(written[token] < started for token in held for started, _ in forgets)
            for action, _, token, is_kept, started, _, reply in own:
                if action in ("add", "pin", "turn") and is_kept and all(ended < started for _, ended in forgets):
                    assert token in held
                for shown in tokens_in(reply or ""):
                    assert not any(written[shown] < began and ended < started for began, ended in forgets)
