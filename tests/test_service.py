"""The example service, over real HTTP on loopback."""

import json
import runpy
import socket
import threading
import time

import httpx
import pytest
import uvicorn
from helpers import ROOT, seen
from langgraph.checkpoint.memory import InMemorySaver

from conversational.testing import StandInModel


class Halting(StandInModel):
    """Stops in mid-reply to a message about an order, until the test ends."""

    def _stream(self, messages, *arguments, **settings):
        for chunk in super()._stream(messages, *arguments, **settings):
            yield chunk
            if messages[-1].text.startswith("My order"):
                RELEASED.wait(60)


RELEASED = threading.Event()


@pytest.fixture
def service(db):
    model, saver = Halting(reply=lambda messages: "Let me see."), InMemorySaver()
    app = runpy.run_path(ROOT / "examples/service.py")["create_app"](model, db, saver)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        runner = threading.Thread(target=server.run, args=([listener],))
        runner.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        ana, ben = (
            httpx.Client(base_url=url, headers={"Authorization": f"Bearer {name}-token"}, timeout=60, trust_env=False)
            for name in ("ana", "ben")
        )
        with ana, ben:
            yield ana, ben, model, saver
        RELEASED.set()
        server.should_exit = True
        runner.join()
        RELEASED.clear()


def say(client, text, chat="today", **params):
    lines = client.post(f"/chats/{chat}", json={"text": text}, params=params).text.splitlines()
    return "".join(json.loads(line[6:]) for line in lines if line.startswith('data: "'))


def remembered(client):
    return [item["text"] for item in client.get("/memories").json() if item["role"] == "human"]


def test_a_dropped_connection_keeps_the_users_message(service):
    ana, _, model, _ = service
    with ana.stream("POST", "/chats/today", json={"text": "My order is 48213."}) as response:
        assert next(response.iter_lines()) == 'data: "Let"'
    for _ in range(600):
        if remembered(ana):
            break
        time.sleep(0.05)
    assert [item["text"] for item in ana.get("/memories").json()] == ["My order is 48213."]
    assert say(ana, "Where is my order?", "tomorrow") == "Let me see." and "48213" in seen(model)


def test_a_user_lists_edits_deletes_exports_and_erases_and_another_cannot(service, db):
    ana, ben, model, saver = service
    for text in ("I live in Ghent.", "I have a secret debt."):
        say(ana, text)
    say(ana, "Off the record.", "private", incognito=True)
    say(ben, "I keep bees.")
    debt, home = (f"/chats/today/messages/{item['id']}" for item in ana.get("/memories").json()[1::2])

    assert httpx.get(f"{ana.base_url}/memories", trust_env=False).status_code in (401, 403)
    assert ben.put(home, json={"text": "Defaced"}).status_code == ben.delete(debt).status_code == 404
    say(ben, "Where do I live?")
    assert "Ghent" not in seen(model) + ben.get("/export").text + ben.get("/memories").text
    assert ben.delete("/memories").json() == {"erased": 4}
    assert remembered(ana) == ["I have a secret debt.", "I live in Ghent."]

    assert ana.put(home, json={"text": "I live in Porto."}).status_code == ana.delete(debt).status_code == 204
    say(ana, "Where do I live, and what do I owe?")
    assert "Porto" in seen(model) and "Ghent" not in seen(model) and "debt" not in seen(model)
    assert "Porto" in ana.get("/export").text
    assert ana.delete("/memories").json() == {"erased": 5}
    assert (remembered(ana), list(saver.list(None))) == ([], []) and b"Porto" not in db.read_bytes()
