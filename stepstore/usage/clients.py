"""Watches model clients, and reports their calls to the meter of the step that is running.

LangChain's callback covers every model of its own. It drops some of what is billed, mostly from
streams, and is not called for a response that fails to parse. So the OpenAI, Anthropic and Bedrock
clients are watched as well, and where both report a call, the client's counts stand.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any
from uuid import UUID

from stepstore.upstream import model_clients
from stepstore.usage.fields import dict_of, first_at, items_at, values_at
from stepstore.usage.hosted_tools import blocks_of
from stepstore.usage.meter import Call, Meter, current_meter
from stepstore.usage.records import Usage
from stepstore.usage.system_prompts import system_prompt
from stepstore.usage.usage import has_counts, is_from_cache, read_usage, response_id

logger = logging.getLogger("stepstore")

_KEPT = ("id", "model", "service_tier", "serviceTier", "tool_usage")
_LAST_EVENTS = ("message_delta", "response.completed", "response.incomplete", "response.failed")
_BASE_URL = "kwargs.azure_endpoint kwargs.openai_api_base kwargs.anthropic_api_url"


def watch(meter: Meter) -> None:
    """Watch the clients that the program has imported by now. Calling this again costs little."""
    model_clients.watch(
        _langchain_handler, _on_http_data, _on_converse, patch_clients=meter.watches_clients
    )


def _watching_meter() -> Meter | None:
    """The clients are patched for the whole process, so each store's own setting is checked here."""
    meter = current_meter.get()
    return meter if meter and meter.watches_clients else None


def _harmless(report: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(report)
    def try_to_report(*args: Any, **kwargs: Any) -> Any:
        try:
            return report(*args, **kwargs)
        except Exception as error:
            # Its message may quote the response.
            logger.warning("A model call may be miscounted: %s.", type(error).__name__)
            return None

    return try_to_report


class _Response:
    """A provider's response, as far as it has arrived."""

    def __init__(self, meter: Meter, request: dict[str, Any]) -> None:
        self._meter = meter
        self._fields: dict[str, Any] = {"request": request, "usage": {}, "content": []}
        self._call: Call | None = None

    def update(self, data: Mapping[str, Any], *, done: bool, has_output: bool = True) -> None:
        fields = self._fields
        fields["content"] += blocks_of(data)
        # A stream's counts are running totals, and its later events leave some of them out.
        usage = dict_of(first_at(data, "usage x_groq.usage choices.usage"))
        counts = {name: count for name, count in usage.items() if count is not None}
        if self._call and not (counts or done):
            return
        fields["usage"] |= counts
        fields["request"]["is_cut_off"] = not has_output
        fields |= {name: data[name] for name in _KEPT if data.get(name)}
        passes = read_usage(fields)
        if self._call is None:
            self._call = self._meter.add(passes, id=response_id(data), done=done)
        else:
            self._call.passes, self._call.done = passes, done
            self._meter.changed(self._call)


@_harmless
def _on_http_data(provider: str, data: Any, http: Any) -> None:
    """`data` is the JSON of a whole response, or of one event in a stream."""
    response, meter = http.extensions.get("stepstore"), _watching_meter()
    if not isinstance(data, dict) or not (response or meter):
        return
    kind = data.get("type")
    body = data.get("message") if kind == "message_start" else data.get("response", data)
    if not isinstance(body, dict):
        return
    is_chunk = data.get("object") == "chat.completion.chunk"
    in_stream = is_chunk or body is not data or kind in ("message_delta", "content_block_start")
    if not (in_stream or has_counts(body)):
        return
    if response is None and meter:
        request = {"provider": provider, "url": str(http.request.url)}
        # Fetching a stored response shows its counts again, unless it ran in the background.
        if http.request.method != "POST" or http.request.url.path.endswith("/cancel"):
            if body.get("background") and has_counts(body):
                meter.add_fetched(read_usage({**body, "request": request}), response_id(body))
            return
        if not (body.get("model") or has_counts(body)):
            return
        # LangChain's callback has the prompt already, and without parsing the whole request.
        if not (body.get("model") and meter.langchain_runs):
            with suppress(Exception):  # An upload is no JSON, and cannot be read again.
                sent = json.loads(http.request.content)
                request["model"] = sent.get("model")  # OpenAI's images and compactions name none.
                if not meter.langchain_runs:
                    meter.add_prompt(system_prompt(sent))
        response = http.extensions["stepstore"] = _Response(meter, request)
    last_chunk = is_chunk and data.get("usage") and not data.get("choices")
    done = bool(last_chunk or kind in _LAST_EVENTS or not in_stream)
    response.update(body, done=done, has_output=kind != "message_start")


@_harmless
def _on_converse(model: str, reply: Mapping[str, Any]) -> Callable[[Any], None] | None:
    """Bedrock names the model only in the request. For a stream, returns what to tell its events."""
    if not (meter := _watching_meter()):
        return None
    response = _Response(meter, {"provider": "aws", "model": model})
    response.update(reply, done="stream" not in reply)

    def on_event(event: Any) -> None:
        metadata = first_at(event, "metadata")
        response.update(metadata or dict_of(event), done=bool(metadata))

    return _harmless(on_event)


@dataclass(frozen=True, slots=True)
class _Run:
    """A call of a LangChain model, from its start to its end."""

    meter: Meter
    earlier_calls: int
    model_class: str
    request: Mapping[str, Any]
    agent: str | None


class _Callbacks:
    """A nested step inherits the handlers of the outer ones, so several may hear of one run."""

    run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def __deepcopy__(self, memo: object) -> "_Callbacks":
        return self

    @_harmless
    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        meter, name = current_meter.get() or self._meter, str(first_at(serialized, "id"))
        watch(meter)  # A node may import its client.
        other = meter.langchain_runs.get(run_id)
        if other and other.meter.depth >= meter.depth:
            return
        provider = first_at(details, "metadata.ls_provider")
        request = {
            "model": first_at(details, "metadata.ls_model_name"),
            "provider": provider,
            "url": first_at(serialized, _BASE_URL),
            "service_tier": first_at(details, "invocation_params.service_tier"),
            "speed": first_at(details, "invocation_params.speed"),
            # LangChain drops Gemini's count of audio tokens, which have a rate of their own.
            "has_audio": "google" in str(provider) and _has_audio(prompts[0]),
        }
        in_step = first_at(details, "metadata.langgraph_node") == meter.origin.node
        agent = None if in_step else first_at(details, "metadata.lc_agent_name")
        meter.langchain_runs[run_id] = _Run(meter, len(meter.calls), name, request, agent)
        meter.add_prompt(system_prompt({"messages": prompts[0]}))

    on_chat_model_start = on_llm_start

    @_harmless
    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        if run := self._meter.langchain_runs.pop(run_id, None):
            _count(run, _reply(response))

    @_harmless
    def on_llm_error(self, error: Any, *, run_id: UUID, response: Any = None, **_: Any) -> None:
        # A stream that broke off is billed too.
        run = self._meter.langchain_runs.pop(run_id, None)
        if run and response and _is_billed(reply := _reply(response)):
            _count(replace(run, request={**run.request, "is_cut_off": True}), reply)


def _has_audio(messages: Any) -> bool:
    blocks = items_at({"messages": messages}, "messages.content")
    kinds = (kind for b in blocks if type(b) is dict for kind in values_at(b, "type mime_type"))
    return any(re.search("audio|video", str(kind)) for kind in kinds)


def _langchain_handler() -> Any:
    meter = current_meter.get()
    if meter and not meter.langchain_handler:
        meter.langchain_handler = model_clients.handler_class(_Callbacks)(meter)
    return meter and meter.langchain_handler


def _reply(result: Any) -> dict[str, Any]:
    """Each of several candidates bears the counts of the whole request, so the first will do."""
    first = next((each for candidates in result.generations for each in candidates), None)
    message = dict_of(getattr(first, "message", None))
    metadata = {**(result.llm_output or {}), **message.get("response_metadata", {})}
    return {**message, "response_metadata": metadata}


def _is_billed(reply: Mapping[str, Any]) -> bool:
    """A provider's answer is billed even if it has no counts. A fake model names no provider."""
    return has_counts(reply) or bool(first_at(reply, "response_metadata.model_provider"))


def _count(run: _Run, reply: Mapping[str, Any]) -> None:
    meter, id = run.meter, response_id(reply)
    if first_at(reply, "response_metadata.status") == "queued" and not has_counts(reply):
        return  # It runs in the background, and counts when it is fetched.
    own, *others = read_usage({**reply, "request": run.request})
    meter.know(id, own)
    if is_from_cache(reply):
        return
    if call := _reported(run, reply, own):
        call.id, call.done, call.agent = id or call.id, True, run.agent
        call.by_langchain = call.by_langchain or run.model_class
        if not (theirs := call.passes[0]).counts:
            call.passes = [replace(theirs, counts=own.counts), *others]
        meter.changed(call)
    elif _is_billed(reply):
        meter.add([own, *others], id=id, by_langchain=run.model_class, agent=run.agent)


def _reported(run: _Run, reply: Mapping[str, Any], usage: Usage) -> Call | None:
    """The call that the model's own client, or a model that it wraps, has reported meanwhile.

    Mixing up two calls that overlap does no harm, since each keeps its own counts.
    """
    ids = {response_id(reply), first_at(reply, "response_metadata.id")} - {None}
    provider = str(usage.provider)

    def likeness(call: Call) -> int:
        theirs = call.passes[0]
        same_counts = bool(usage.counts) and theirs.totals == usage.totals
        same_model = theirs.model == usage.model
        if call.by_langchain:
            is_wrapped = call.id in ids or (same_counts and same_model)
            return int(is_wrapped and call.by_langchain != run.model_class)
        same_client = str(theirs.provider) in provider.replace("bedrock", "aws")
        return 8 * (call.id in ids) + 4 * same_counts + 2 * same_model + same_client

    best = max(run.meter.calls[run.earlier_calls :], key=likeness, default=None)
    return best if best and likeness(best) else None
