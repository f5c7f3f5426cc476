"""What the tests share. Every language model here is a stand-in."""

import json
import socket
import subprocess
import sys
import textwrap
import threading
import time
import urllib.request
import uuid
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph

from conversational import MemoryMiddleware, MemoryRecall, MemoryStore, with_memory
from conversational.testing import StandInModel

ROOT = Path(__file__).parent.parent
INTRODUCTION = "Hi! My name is Alice and I live in San Francisco."
FILLERS = [
    ("The bus was late again this morning.", "That is annoying."),
    ("Tomatoes need a lot of sun.", "They certainly do."),
    ("The printer has jammed twice today.", "Try thicker paper."),
    ("A storm is forecast for the coast.", "Stay indoors."),
]


def age_out(memory, session_id="s", **ids):
    for question, answer in FILLERS:
        memory.add([("user", question), ("assistant", answer)], session_id=session_id, **ids)


def exchange(memory, question, answer="Okay.", session_id="s", **arguments):
    return memory.add([("user", question), ("assistant", answer)], session_id=session_id, **arguments)


def ask(text, session_id="s", **more):
    return {"messages": [("user", text)], "session_id": session_id, **more}


def thread(name="t", **more):
    return {"configurable": {"thread_id": name, **more}}


def say(chat, *lines, session="s", name="t", **configurable):
    for text in lines:
        result = chat.invoke(ask(text, session, user_id="u"), thread(name, **configurable))
    return result


def find(memory, text):
    return next(hit for hit in memory.browse(user_id="u") if hit.excerpt == text)


def texts(messages):
    return [message.text for message in messages]


def excerpts(hits):
    return [hit.excerpt for hit in hits]


def seen(model):
    """The text of the model's last prompt."""
    return "\n".join(texts(model.prompts[-1]))


def call(name, **args):
    return {"name": name, "args": args, "id": f"call_{uuid.uuid4().hex[:8]}"}


@tool
def weather(city: str) -> str:
    """Get the weather."""
    get_stream_writer()({"looking up": city})
    return f"Sunny in {city}"


def echo(messages):
    """Calls the weather tool when asked, and otherwise answers in a way that shows what it answers."""
    last = messages[-1]
    if last.type == "human" and "weather" in last.text.rpartition("</memory>")[2]:
        return AIMessage("", tool_calls=[call("weather", city="Paris"), call("weather", city="Rome")])
    return f"Re: {last.text.rpartition('</memory>')[2].strip()[:80]}"


def react(reply=echo, tools=(weather,), **arguments):
    model = StandInModel(reply=reply)
    return model, create_agent(model, list(tools), **arguments)


def assert_valid(prompt, alternating=True):
    """What the strictest providers demand."""
    turns = prompt[1:] if prompt[0].type == "system" else prompt
    assert "system" not in [message.type for message in turns]
    assert turns[0].type == "human"
    open_calls = set()
    for message in turns:
        if message.type == "tool":
            open_calls.remove(message.tool_call_id)
        else:
            assert not open_calls
            open_calls = {item["id"] for item in getattr(message, "tool_calls", [])}
    assert not open_calls
    if alternating:
        assert all(first.type != second.type or first.type == "tool" for first, second in pairwise(turns))


class WordHash(Embeddings):
    """A quick embedder for tests of storage: a bag of hashed words. It can be told to fail or to wait."""

    def __init__(self, size=64, salt=""):
        self.size, self.salt, self.texts = size, salt, []
        self.before = lambda texts: None

    def embed_documents(self, texts):
        self.before(texts)
        self.texts += texts
        vectors = [[0.0] * self.size for _ in texts]
        for vector, text in zip(vectors, texts, strict=True):
            for word in text.lower().split():
                vector[zlib.crc32((self.salt + word.strip(".,?!")).encode()) % self.size] += 1
        return vectors

    def embed_query(self, text):
        return self.embed_documents([text])[0]


def python(source, *arguments):
    prelude = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
    prelude += "from conversational import SimpleMemory, VectorMemory\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, arguments)]


def run_python(source, *arguments, **settings):
    done = subprocess.run(python(source, *arguments), capture_output=True, text=True, timeout=180, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def chroma_server(folder, port=None):
    port = port or free_port()
    command = [
        Path(sys.executable).parent / "chroma",
        "run",
        "--path",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v2/heartbeat", timeout=1).close()
                    break
                except OSError:
                    time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.kill()


class FakeOpenAI(ThreadingHTTPServer):
    """OpenAI's wire format on loopback, in front of a stand-in. It records each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _OpenAIHandler)
        self.url, self.requests, self.status = f"http://127.0.0.1:{self.server_port}/v1", [], 200
        self.most_inputs, self.omits_zero, self.reply = 2048, False, None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def bodies(self, path):
        return [body for at, body, _ in self.requests if at.endswith(path)]


class _OpenAIHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body, self.headers["Authorization"]))
        kind = "application/json"
        status = 400 if len(body.get("input", ())) > self.server.most_inputs else self.server.status
        if status != 200:
            reply = json.dumps({"error": {"message": f"Rejected {self.headers['Authorization']} with {body}"}})
        elif self.path.endswith("/embeddings"):
            vectors = list(enumerate(WordHash().embed_documents(body["input"])))
            data = [{"index": n, "embedding": vector} for n, vector in reversed(vectors)]
            if self.server.omits_zero:
                del data[-1]["index"]
            reply = json.dumps({"data": data})
        else:
            text, head = (
                self.server.reply or f"I was sent {len(body['messages'])} messages.",
                {"id": f"c{uuid.uuid4().hex}", "model": body["model"]},
            )
            if body.get("stream"):
                deltas = [{"role": "assistant", "content": word} for word in (text[:5], text[5:])]
                events = [json.dumps({**head, "choices": [{"index": 0, "delta": delta}]}) for delta in deltas]
                kind, reply = "text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
            else:
                message = {"role": "assistant", "content": text}
                reply = json.dumps({**head, "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "20")
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(reply.encode())


FRONT_ENDS = ["wrapper", "middleware", "nodes"]


class _WiredState(MessagesState):
    session_id: str
    user_id: str
    memory_report: dict


def with_front_end(
    front_end, model, memory, middleware=(), options=(), tools=(weather,), checkpointer=None, **arguments
):
    """A `create_agent` with memory, given in one of the three ways."""
    options = dict(options)
    if front_end == "middleware":
        middleware = [MemoryMiddleware(memory, **options), *middleware]
        return create_agent(model, list(tools), middleware=middleware, checkpointer=checkpointer, **arguments)
    agent = create_agent(model, list(tools), middleware=middleware, **arguments)
    if front_end == "wrapper":
        return with_memory(agent, memory, checkpointer=checkpointer, **options)
    steps = [("recall", MemoryRecall(memory, **options)), ("agent", agent), ("store", MemoryStore(memory, **options))]
    return StateGraph(_WiredState).add_sequence(steps).add_edge(START, "recall").compile(checkpointer)
