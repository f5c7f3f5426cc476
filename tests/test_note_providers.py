"""Notes through the real OpenAI and Anthropic clients, against a loopback server in front of a stand-in."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from test_notes import facts, take_notes, tell

from conversational import VectorMemory


class Provider(ThreadingHTTPServer):
    """`trouble` gets a request's text, and names what goes wrong with it, if anything does."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.trouble = f"http://127.0.0.1:{self.server_port}", [], lambda text: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        task, data = body.get("system") or body["messages"][0]["content"], body["messages"][-1]["content"]
        trouble = self.server.trouble(data if "links" not in task else "")
        is_structured = "response_format" in body or "format" in body.get("output_config", {})
        trouble = None if trouble == "no structure" and not is_structured else trouble
        self.server.requests.append(
            SimpleNamespace(at=time.monotonic(), is_structured=is_structured, trouble=trouble, headers=self.headers)
        )
        text = take_notes([SimpleNamespace(text=task), SimpleNamespace(text=data)]).removeprefix("```json").strip("`\n")
        text = {"cut": text[:40], "refused": "", "reasons": f'<think>{{"facts": ["A draft"]}}</think>{text}'}.get(
            trouble, text
        )
        status, message = {
            "limited": (429, "Slow down"),
            "too long": (400, f"prompt is too long for the context window: {data}"),
            "filtered": (400, f"Blocked by the content filtering policy: {data}"),
            "no structure": (400, "response_format or output_config is not supported"),
        }.get(trouble, (200, ""))
        if status != 200:
            reply = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        elif self.path.endswith("messages"):
            ending = {"cut": "max_tokens", "refused": "refusal"}.get(trouble, "end_turn")
            reply = {"id": "m", "type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
            reply |= {"model": body["model"], "stop_reason": ending, "usage": {"input_tokens": 1, "output_tokens": 1}}
        else:
            ending = {"cut": "length", "refused": "content_filter"}.get(trouble, "stop")
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": ending}
            reply = {"id": "c", "model": body["model"], "choices": [choice]}
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def server():
    with Provider() as server:
        yield server
        server.shutdown()


@pytest.fixture(params=["gpt-4.1-mini", "an-open-model", "claude-haiku-4-5"])
def memory(request, server):
    kind = ChatAnthropic if "claude" in request.param else ChatOpenAI
    with VectorMemory(
        embedder=None, notes=kind(model=request.param, base_url=server.url, api_key="k", max_retries=0)
    ) as memory:
        memory.model_name = request.param
        yield memory


def test_structured_output_is_used_where_there_is_one_and_a_time_out_is_set(memory, server):
    tell(memory, "My home is Leeds", 9), tell(memory, "My home is Ghent", 8)
    assert memory.flush() and facts(memory) == ["home: Ghent"]
    assert {request.is_structured for request in server.requests} == {memory.model_name != "an-open-model"}
    assert float(server.requests[0].headers["x-stainless-read-timeout"]) == 180


@pytest.mark.parametrize("trouble", ["reasons", "no structure"])
def test_inline_reasoning_and_a_plainer_gateway_are_no_trouble(memory, server, trouble):
    server.trouble = lambda text: trouble
    tell(memory, "My home is Leeds", 9)
    assert memory.flush() and facts(memory) == ["home: Leeds"]


@pytest.mark.parametrize("trouble", ["cut", "too long"])
def test_a_batch_that_is_too_long_is_split(memory, server, trouble):
    has_begun = threading.Event()
    server.trouble = lambda text: has_begun.set() or (trouble if text.count("] user:") > 3 else None)
    memory.add(
        [pair for n in range(10) for pair in (("user", f"My thing{n} is here"), ("assistant", "OK"))],
        session_id="s",
        user_id="u",
    )
    assert has_begun.wait(30)  # A flush plans anew, and must not pay for the same failure again.
    assert memory.flush() and len(facts(memory)) == 10
    assert sum(request.trouble is not None for request in server.requests) == 3


@pytest.mark.parametrize("trouble", ["refused", "filtered"])
def test_refused_content_is_set_aside(memory, server, trouble, caplog):
    server.trouble = lambda text: trouble if "Grim" in text else None
    tell(memory, "My story is Grim", 9), tell(memory, "My poem is Grim", 8), tell(memory, "My pet is Rex", 7)
    memory.flush()
    assert facts(memory) == ["pet: Rex"] and caplog.text.count("set aside") == 2 and "Grim" not in caplog.text


def test_a_rate_limit_holds_back_all_users_for_as_long_as_it_asks(memory, server):
    server.trouble = lambda text: (
        "limited" if not server.requests or time.monotonic() < server.requests[0].at + 0.9 else None
    )
    for number in range(30):
        tell(memory, "My pet is Rex", 3, user_id=f"u{number}-")
    assert memory.flush() and facts(memory, user_id="u29-") == ["pet: Rex"]
    assert sum(request.trouble == "limited" for request in server.requests) <= 4
