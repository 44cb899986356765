"""Stands in for OpenAI's and Anthropic's APIs on loopback. Equal requests get equal answers.

A user's message such as `call add {"a": 1}; call stop {}` has those tools called, one in each
answer, as far as the request offers them. Then the model says what the last one returned.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

_numbers = count()


def _text(content):
    if isinstance(content, list):
        return " ".join(_text(part.get("text") or part.get("content")) for part in content)
    return content or ""


def _answer(request):
    """A text, or a tool's name and arguments."""
    offered = {tool.get("function", tool)["name"] for tool in request.get("tools", ())}
    wanted = []
    for message in request["messages"]:
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if message["role"] == "user" and not any(p["type"] == "tool_result" for p in parts):
            wanted = re.findall(
                r"(?:^|; )call (\w+) (\{.*?\})(?=; call|$)", _text(message["content"])
            )
        made = [call["function"]["name"] for call in message.get("tool_calls", ())]
        made += [part["name"] for part in parts if part["type"] == "tool_use"]
        wanted = [call for call in wanted if call[0] not in made]
    last = _text(request["messages"][-1]["content"])
    ending = last[:60] if len(last) < 300 else "..."
    said = f"I read {len(request['messages'])} messages ending {ending}"
    return next((call for call in wanted if call[0] in offered), said)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = _answer(request)
        call_id = (
            "call_"
            + hashlib.sha256(repr([answer, len(request["messages"])]).encode()).hexdigest()[:8]
        )
        reply = _anthropic if self.path.endswith("messages") else _openai
        whole, events = reply(f"id-{next(_numbers):032}", request["model"], answer, call_id)
        lines = [f"event: {e.get('type', 'message')}\ndata: {json.dumps(e)}\n\n" for e in events]
        body = ("".join(lines) if request.get("stream") else json.dumps(whole)).encode()
        self.send_response(200)
        kind = "text/event-stream" if request.get("stream") else "application/json"
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _openai(id, model, answer, call_id):
    if isinstance(answer, str):
        message, deltas = (
            {"content": answer},
            [{"content": w} for w in re.findall(r"\S+\s*", answer)],
        )
    else:
        call = {
            "id": call_id,
            "type": "function",
            "function": dict(zip(["name", "arguments"], answer, strict=True)),
        }
        message, deltas = (
            {"content": None, "tool_calls": [call]},
            [{"tool_calls": [call | {"index": 0}]}],
        )
    head, role = {"id": id, "model": model, "created": 1}, {"role": "assistant"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    choice = {"index": 0, "finish_reason": "stop"}
    events = [head | {"choices": [{"index": 0, "delta": role | delta}]} for delta in deltas]
    events.append(head | {"choices": [choice | {"delta": {}}], "usage": usage})
    return head | {"choices": [choice | {"message": role | message}], "usage": usage}, events


def _anthropic(id, model, answer, call_id):
    if isinstance(answer, str):
        block, start = {"type": "text", "text": answer}, {"text": ""}
        deltas = [{"type": "text_delta", "text": word} for word in re.findall(r"\S+\s*", answer)]
    else:
        block = {
            "type": "tool_use",
            "id": call_id,
            "name": answer[0],
            "input": json.loads(answer[1]),
        }
        start, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": answer[1]}]
    usage, stop = {"input_tokens": 10, "output_tokens": 5}, {"stop_reason": "end_turn"}
    head = {"id": id, "type": "message", "role": "assistant", "model": model, "usage": usage}
    return head | stop | {"content": [block]}, [
        {"type": "message_start", "message": head | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block | start},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


@contextmanager
def providers():
    """Yields the server's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
