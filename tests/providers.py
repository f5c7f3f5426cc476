"""Anthropic's and OpenAI's wire formats on loopback, with their rules, in front of a stand-in for a model."""

import hashlib
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Refused(Exception):
    pass


class StrictProvider(ThreadingHTTPServer):
    """It calls the `weather` tool twice in a row when asked about the weather, and otherwise says "Okay."."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.expired, self.responses = [], set(), {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def messages(self, body):
        messages = [{**message, "content": _blocks(message["content"])} for message in body["messages"]]
        blocks = [block for message in messages for block in message["content"]]
        _require(messages[0]["role"] == messages[-1]["role"] == "user", "a user must come first and last")
        _require(all(block["text"].strip() for block in blocks if block["type"] == "text"), "blank text")
        _require(sum("cache_control" in block for block in blocks) <= 4, "too many cache marks")
        _require(not any(link in json.dumps(blocks) for link in self.expired), "an image cannot be fetched")
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        _require(
            calls == [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"], "unpaired tools"
        )
        asked = max(
            n for n, m in enumerate(messages) if m["role"] == "user" and m["content"][0]["type"] != "tool_result"
        )
        for position, message in enumerate(messages):
            signatures = [block["signature"] for block in message["content"] if block["type"] == "thinking"]
            _require(set(signatures) <= {_signature(body, messages[:position])}, "what precedes the thinking changed")
            _require(signatures or position < asked or message["role"] == "user", "this turn's thinking is missing")
        thinking = {"type": "thinking", "thinking": "Hmm.", "signature": _signature(body, messages)}
        block = {"type": "text", "text": "Okay."}
        if _wants_tool(messages[asked]["content"][-1].get("text", ""), len(messages[asked:]) // 2):
            block = {"type": "tool_use", "id": _id("toolu"), "name": "weather", "input": {"city": "Oslo"}}
        usage = {"input_tokens": 1, "output_tokens": 1}
        return {"id": _id("msg"), "type": "message", "role": "assistant", "content": [thinking, block], "usage": usage}

    def completions(self, body):
        messages = body["messages"]
        _require("system" not in [message["role"] for message in messages[1:]], "a late system message")
        calls = [call["id"] for message in messages for call in message.get("tool_calls", [])]
        _require(calls == [m["tool_call_id"] for m in messages if m["role"] == "tool"], "unpaired tools")
        asked = max(position for position, message in enumerate(messages) if message["role"] == "user")
        reply = {"role": "assistant", "content": "Okay."}
        if _wants_tool(messages[asked]["content"], len(messages[asked:]) // 2):
            function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
            reply |= {"content": None, "tool_calls": [{"id": _id("call"), "type": "function", "function": function}]}
        return {"id": _id("c"), "model": "any", "choices": [{"index": 0, "message": reply, "finish_reason": "stop"}]}

    def respond(self, body):
        items = [*self.responses.get(body.get("previous_response_id"), []), *body["input"]]
        ids = {item.get("id") or "" for item in items}
        _require(all(f"rs_{name[4:]}" in ids for name in ids if name.startswith("msg_")), "a reasoning item is missing")
        calls, results = (
            [i["call_id"] for i in items if i.get("type") == t] for t in ("function_call", "function_call_output")
        )
        _require(calls == results, "unpaired tools")
        asked = max(position for position, item in enumerate(items) if item.get("role") == "user")
        key, done = uuid.uuid4().hex, sum(item.get("type") == "function_call" for item in items[asked:])
        text = {"type": "output_text", "text": "Okay.", "annotations": []}
        item = {"type": "message", "id": f"msg_{key}", "role": "assistant", "status": "completed", "content": [text]}
        if _wants_tool(str(items[asked]["content"]), done):
            item = {
                "type": "function_call",
                "id": f"fc_{key}",
                "call_id": key,
                "name": "weather",
                "arguments": '{"city": "Oslo"}',
            }
        output = [{"type": "reasoning", "id": f"rs_{key}", "summary": []}, item]
        self.responses[f"resp_{key}"] = items + output
        return {"id": f"resp_{key}", "object": "response", "created_at": 1, "model": "any", "output": output}


def _require(holds, rule):
    if not holds:
        raise Refused(rule)


def _id(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _signature(body, before):
    return hashlib.sha256(
        json.dumps([body.get("system"), body.get("tools"), before], sort_keys=True).encode()
    ).hexdigest()


def _wants_tool(question, calls_so_far):
    return "weather" in question.rpartition("</memory>")[2] and calls_so_far < 2


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        routes = {
            "messages": self.server.messages,
            "completions": self.server.completions,
            "responses": self.server.respond,
        }
        try:
            status, reply = 200, routes[self.path.partition("?")[0].rpartition("/")[2]](body)
        except Refused as rule:
            status, reply = 400, {"type": "error", "error": {"type": "invalid_request_error", "message": str(rule)}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())
