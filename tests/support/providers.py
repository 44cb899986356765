"""Stands in for the APIs of OpenAI, Anthropic, Bedrock and Gemini on loopback, and keeps a bill.

It calls the tool that the last user message names, and otherwise answers. No two requests have the
same counts. It needs only the standard library, so any environment can run it.
"""

import json
import re
import struct
import threading
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import unquote

ADVISOR = "claude-opus-4-6"
_REASONING_BESIDE_OUTPUT = {"grok": "x-ai", "gemini": "google"}
_ARGUMENTS = {
    "Answer": {"answer": "yes"},
    "task": {"description": "use lookup", "subagent_type": "helper"},
}

_SEARCH = {"type": "web_search_call", "action": {"type": "search", "query": "rates"}}
_ID_PREFIXES = {"image_generation": "ig"}
_OPENAI_TOOLS = {
    "web_search": _SEARCH,
    "failed_search": _SEARCH | {"status": "failed"},
    "open_page": _SEARCH | {"action": {"type": "open_page", "url": "https://example.com"}},
    "file_search": {"type": "file_search_call", "queries": ["rates"]},
    "code_interpreter": {"type": "code_interpreter_call", "code": "1", "container_id": "c"},
    "image_generation": {"type": "image_generation_call", "result": "AAAA"},
}


@dataclass(frozen=True)
class Charge:
    account: str
    """The first part of the request's path, so that each case can have a bill of its own."""
    provider: str
    model: str
    tier: str | None
    input: int
    """With the cache reads and writes, as `output` is with the reasoning."""
    read: int
    write: int
    write_1h: int
    output: int
    reasoning: int
    web_searches: int = 0
    storage_searches: int = 0


class Providers(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.charges = []
        self.numbers = count(1)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def url(self, account):
        return f"http://127.0.0.1:{self.server_port}/{account}"

    def bill(self, account):
        """The totals by model and tier, under the names that token_usage has."""
        totals = defaultdict(Counter)
        for charge in self.charges:
            if charge.account == account:
                totals[charge.model, charge.tier].update(
                    input_tokens=charge.input,
                    cached_input_tokens=charge.read,
                    cache_write_tokens=charge.write,
                    output_tokens=charge.output,
                    reasoning_tokens=charge.reasoning,
                )
        return {key: dict(counts) for key, counts in totals.items()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.number = next(self.server.numbers)
        self.account, _, self.route = unquote(self.path[1:]).partition("?")[0].partition("/")
        self.text = json.dumps({"answer": f"reply {self.number}"})
        if "garble" in json.dumps(self.body):
            self.text = "no JSON"
        name = self.route.rpartition("/")[2].rpartition(":")[2].replace("-", "_")
        getattr(self, f"serve_{name}")()

    def uses(self, tool):
        """How often a hosted tool runs. A prompt asks for it as in `3 web_search`."""
        asked = re.search(rf"(\d+) {tool}", json.dumps(self.body))
        return int(asked[1]) if asked else 0

    def charge(
        self, provider, model, *, tier=None, read=0, write=0, write_1h=0, reasoning=0, **uses
    ):
        n = next(self.server.numbers)
        tokens_in, tokens_out = 1000 + 7 * n + read + write, 50 + n + reasoning
        made = Charge(
            self.account,
            provider,
            model,
            tier,
            tokens_in,
            read,
            write,
            write_1h,
            tokens_out,
            reasoning,
            **uses,
        )
        self.server.charges.append(made)
        return made

    def reply(self, body, content_type="application/json"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, events):
        lines = (
            (f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n"
            for e in events
        )
        self.reply("".join(lines).encode(), "text/event-stream")

    def tool_call(self, messages):
        """The name and arguments of the call to make, if any."""
        last = messages[-1] if isinstance(messages, list) else {"role": "user", "content": messages}
        said = json.dumps(last.get("content"))
        if last.get("role") != "user" or "tool_result" in said:
            return None
        for tool in self.body.get("tools") or ():
            name = tool.get("function", tool).get("name")
            if f"use {name}" in said or name == "Answer":
                return name, _ARGUMENTS.get(name, {"query": "ZFA04Y"})
        return None

    def openai_charge(self):
        model, tier = self.body["model"], self.body.get("service_tier")
        if provider := _REASONING_BESIDE_OUTPUT.get(model.partition("-")[0]):
            return self.charge(provider, model, read=640, reasoning=4000)
        uses = {
            "web_searches": self.uses("web_search"),
            "storage_searches": self.uses("file_search"),
        }
        return self.charge("openai", model, tier=tier, read=640, reasoning=12, **uses)

    def serve_embeddings(self):
        tokens = 30 + self.number
        model = self.body["model"]
        self.server.charges.append(
            Charge(self.account, "openai", model, None, tokens, 0, 0, 0, 0, 0)
        )
        data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        self.reply({"object": "list", "data": data, "model": model, "usage": usage})

    def serve_completions(self):
        charge = self.openai_charge()
        usage = {
            "prompt_tokens": charge.input,
            "completion_tokens": charge.output,
            "total_tokens": charge.input + charge.output,
            "prompt_tokens_details": {"cached_tokens": charge.read},
            "completion_tokens_details": {"reasoning_tokens": charge.reasoning},
        }
        if charge.provider != "openai":
            usage["completion_tokens"] -= charge.reasoning
        message, reason = {"role": "assistant", "content": self.text}, "stop"
        if call := self.tool_call(self.body["messages"]):
            function = {"name": call[0], "arguments": json.dumps(call[1])}
            made = {
                "index": 0,
                "id": f"call_{self.number}",
                "type": "function",
                "function": function,
            }
            message, reason = {"role": "assistant", "tool_calls": [made]}, "tool_calls"
        head = {"id": f"chatcmpl-{self.number}", "created": 1, "model": charge.model}
        head["service_tier"] = charge.tier or "default"
        if not self.body.get("stream"):
            choices = [
                {"index": index, "message": message, "finish_reason": reason}
                for index in range(self.body.get("n") or 1)
            ]
            return self.reply(
                head | {"object": "chat.completion", "choices": choices, "usage": usage}
            )
        chunks = [
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        ]
        if (self.body.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        return self.stream(head | {"object": "chat.completion.chunk"} | each for each in chunks)

    def serve_responses(self):
        charge = self.openai_charge()
        part = {"type": "output_text", "text": self.text, "annotations": []}
        item = {
            "type": "message",
            "id": f"msg_{self.number}",
            "role": "assistant",
            "content": [part],
        }
        if call := self.tool_call(self.body["input"]):
            item = {"type": "function_call", "id": f"fc_{self.number}", "name": call[0]}
            item |= {"call_id": f"call_{self.number}", "arguments": json.dumps(call[1])}
        item["status"] = "completed"
        hosted = [
            {"id": f"{_ID_PREFIXES.get(tool, tool)}_{self.number}_{n}", "status": "completed"}
            | fields
            for tool, fields in _OPENAI_TOOLS.items()
            for n in range(self.uses(tool))
        ]
        begun = {
            "id": f"resp_{self.number}",
            "object": "response",
            "created_at": 1,
            "model": charge.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "text": self.body.get("text"),
        }
        usage = {
            "input_tokens": charge.input,
            "output_tokens": charge.output,
            "total_tokens": charge.input + charge.output,
            "input_tokens_details": {"cached_tokens": charge.read, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": charge.reasoning},
        }
        whole = begun | {"status": "completed", "output": [item, *hosted], "usage": usage}
        whole["service_tier"] = charge.tier or "default"
        if not self.body.get("stream"):
            return self.reply(whole)
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0, "logprobs": []}
        text = {"type": "response.output_text.delta", "delta": self.text, **place}
        ended = {"type": "response.output_text.done", "text": self.text, **place}
        events = [
            {"type": "response.created", "response": begun},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            *([] if call else [text, ended]),
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            *(
                {"type": "response.output_item.done", "output_index": index, "item": each}
                for index, each in enumerate(hosted, 1)
            ),
            {"type": "response.completed", "response": whole},
        ]
        return self.stream(event | {"sequence_number": n} for n, event in enumerate(events))

    def serve_messages(self):
        def usage_of(charge):
            return {
                "input_tokens": charge.input - charge.read - charge.write,
                "cache_read_input_tokens": charge.read,
                "cache_creation_input_tokens": charge.write,
                "cache_creation": {
                    "ephemeral_5m_input_tokens": charge.write - charge.write_1h,
                    "ephemeral_1h_input_tokens": charge.write_1h,
                },
                "output_tokens": charge.output,
            }

        model = self.body["model"]
        searches = self.uses("web_search")
        # LangChain drops the time to live from a stream, and so cannot price a longer one alone.
        cache = {"read": 900, "write": 300, "write_1h": 0 if searches else 100}
        usage = usage_of(self.charge("anthropic", model, web_searches=searches, **cache))
        usage["server_tool_use"] = {"web_search_requests": searches, "web_fetch_requests": 0}
        error = {"type": "web_search_tool_result_error", "error_code": "max_uses_exceeded"}
        hosted = []
        for n, found in enumerate([[]] * searches + [error] * self.uses("failed_search")):
            hosted += [
                {
                    "type": "server_tool_use",
                    "id": f"srvtoolu_{n}",
                    "name": "web_search",
                    "input": {},
                },
                {
                    "type": "web_search_tool_result",
                    "tool_use_id": f"srvtoolu_{n}",
                    "content": found,
                },
            ]
        if self.uses("code_interpreter"):
            name = "bash_code_execution"
            ran = {"type": f"{name}_result", "stdout": "", "stderr": "", "return_code": 0}
            hosted += [
                {"type": "server_tool_use", "id": "srvtoolu_c", "name": name, "input": {}},
                {"type": f"{name}_tool_result", "tool_use_id": "srvtoolu_c", "content": ran},
            ]
        if "context_management" in self.body:
            advice = {"type": "advisor_result", "text": "Go on"}
            hosted.append({"type": "advisor_tool_result", "tool_use_id": "a", "content": advice})
            usage["iterations"] = [
                {"type": "compaction", **usage_of(self.charge("anthropic", model, read=50))},
                {"type": "advisor_message", "model": ADVISOR}
                | usage_of(self.charge("anthropic", ADVISOR)),
                {"type": "message", **usage},
            ]
        block = {"type": "text", "text": self.text}
        start, delta = block | {"text": ""}, {"type": "text_delta", "text": self.text}
        if call := self.tool_call(self.body["messages"]):
            block = {
                "type": "tool_use",
                "id": f"toolu_{self.number}",
                "name": call[0],
                "input": call[1],
            }
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
        head = {"id": f"msg_{self.number}", "type": "message", "role": "assistant", "model": model}
        stop = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
        if not self.body.get("stream"):
            return self.reply(head | stop | {"content": [block, *hosted], "usage": usage})
        # As in the real stream, only the first event splits the writes, and only the last has passes.
        first = {k: v for k, v in usage.items() if k != "iterations"} | {"output_tokens": 1}
        last = {k: v for k, v in usage.items() if k != "cache_creation"}
        return self.stream(
            [
                {"type": "message_start", "message": head | {"content": [], "usage": first}},
                {"type": "content_block_start", "index": 0, "content_block": start},
                {"type": "content_block_delta", "index": 0, "delta": delta},
                {"type": "content_block_stop", "index": 0},
                *(
                    {"type": f"content_block_{edge}", "index": index, "content_block": each}
                    for index, each in enumerate(hosted, 1)
                    for edge in ("start", "stop")
                ),
                {"type": "message_delta", "delta": stop, "usage": last},
                {"type": "message_stop"},
            ]
        )

    def bedrock_usage(self):
        charge = self.charge("aws", self.route.split("/")[1], read=200, write=80)
        return {
            "inputTokens": charge.input - charge.read - charge.write,
            "cacheReadInputTokens": charge.read,
            "cacheWriteInputTokens": charge.write,
            "outputTokens": charge.output,
            "totalTokens": charge.input + charge.output,
        }

    def serve_converse(self):
        output = {"message": {"role": "assistant", "content": [{"text": self.text}]}}
        self.reply({"output": output, "stopReason": "end_turn", "usage": self.bedrock_usage()})

    def serve_converse_stream(self):
        def frame(kind, body):
            headers = b"".join(
                bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
                for name, value in ((b":event-type", kind), (b":message-type", b"event"))
            )
            data = json.dumps(body).encode()
            sizes = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
            message = sizes + struct.pack(">I", zlib.crc32(sizes)) + headers + data
            return message + struct.pack(">I", zlib.crc32(message))

        text = frame(b"contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": self.text}})
        metadata = frame(b"metadata", {"usage": self.bedrock_usage()})
        self.reply(text + metadata, "application/vnd.amazon.eventstream")

    def gemini_response(self):
        model = self.route.rpartition("/")[2].partition(":")[0]
        queries = [f"query {n}" for n in range(self.uses("web_search"))]
        searches = len(queries) if model.startswith("gemini-3") else len(queries[:1])
        tier = self.body.get("serviceTier")
        charge = self.charge(
            "google", model, tier=tier, read=300, reasoning=20, web_searches=searches
        )
        content = {"role": "model", "parts": [{"text": self.text}]}
        if self.uses("image_generation"):
            content["parts"].append({"inlineData": {"mimeType": "image/png", "data": "AAAA"}})
        grounding = {"groundingMetadata": {"webSearchQueries": queries}} if queries else {}
        return {
            "responseId": f"gemini-{self.number}",
            "modelVersion": model,
            "candidates": [{"content": content, "finishReason": "STOP", **grounding}],
            "usageMetadata": {
                "serviceTier": tier or "standard",
                "promptTokenCount": charge.input - 400,
                "toolUsePromptTokenCount": 400,
                "cachedContentTokenCount": charge.read,
                "candidatesTokenCount": charge.output - charge.reasoning,
                "thoughtsTokenCount": charge.reasoning,
                "totalTokenCount": charge.input + charge.output,
            },
        }

    def serve_generateContent(self):
        self.reply(self.gemini_response())

    def serve_streamGenerateContent(self):
        self.stream([self.gemini_response()])
