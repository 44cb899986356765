"""Watches model clients, and reports their calls to the meter of the step that is running.

LangChain's callback covers every model of its own. It drops some of what is billed, mostly from
streams, and is not called for a response that fails to parse. So the OpenAI, Anthropic and Bedrock
clients are watched as well, and where both report a call, theirs stands.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any
from uuid import UUID

from stepstore.upstream import model_clients
from stepstore.usage.meter import Call, Meter, current_meter
from stepstore.usage.usage import (
    counts_holder,
    fields_of,
    is_from_cache,
    read_usage,
    response_id,
    value_at,
)

logger = logging.getLogger("stepstore")

_KEPT = ("id", "model", "service_tier")
_LAST_EVENTS = ("message_delta", "response.completed", "response.incomplete", "response.failed")


def watch_clients() -> None:
    """Watch those that the program has imported by now. Calling this again costs little."""
    model_clients.watch(_langchain_handler, _on_http_data, _on_converse)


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

    def __init__(self, meter: Meter, provider: str, url: str | None, **fields: Any) -> None:
        self._meter = meter
        self._url = url
        self._fields = {"provider_name": provider, "usage": {}, **fields}
        self._call: Call | None = None

    def update(self, data: Mapping[str, Any], *, done: bool) -> None:
        # A stream's counts are running totals, and its later events leave some of them out.
        counts = {k: v for k, v in fields_of(data.get("usage")).items() if v is not None}
        if self._call and not (counts or done):
            return
        self._fields["usage"] |= counts
        self._fields |= {name: data[name] for name in (*_KEPT, "serviceTier") if data.get(name)}
        passes = read_usage(self._fields)
        if self._call is None:
            id = response_id(self._fields)
            self._call = self._meter.add(passes, id=id, url=self._url, done=done)
        else:
            self._call.passes, self._call.done = passes, done
            self._meter.changed(self._call)


@_harmless
def _on_http_data(provider: str, data: Any, http: Any) -> None:
    """`data` is the JSON of a whole response, or of one event in a stream."""
    response = http.extensions.get("stepstore")
    if not isinstance(data, dict) or not (response or current_meter.get()):
        return
    kind = data.get("type")
    body = data.get("message") if kind == "message_start" else data.get("response", data)
    if not isinstance(body, dict):
        return
    is_chunk = data.get("object") == "chat.completion.chunk"
    in_stream = is_chunk or body is not data or kind == "message_delta"
    if response is None:
        meter, request = current_meter.get(), http.request
        if not meter:
            return
        # Fetching a stored response shows its counts again, unless it ran in the background.
        if request.method != "POST" or request.url.path.endswith("/cancel"):
            if body.get("background") and counts_holder(body):
                usage = read_usage({**body, "provider_name": provider})
                meter.add_fetched(usage, response_id(body), str(request.url))
            return
        if not ((in_stream and body.get("model")) or counts_holder(body)):
            return
        response = http.extensions["stepstore"] = _Response(meter, provider, str(request.url))
    last_chunk = is_chunk and data.get("usage") and not data.get("choices")
    if in_stream or counts_holder(body):
        response.update(body, done=bool(last_chunk or kind in _LAST_EVENTS or not in_stream))


@_harmless
def _on_converse(model: str, reply: Mapping[str, Any]) -> Callable[[Any], None] | None:
    """Bedrock names the model only in the request. For a stream, returns what to tell its events."""
    if not (meter := current_meter.get()):
        return None
    response = _Response(meter, "aws", None, model=model, id=response_id(reply))
    response.update(reply, done="stream" not in reply)

    def on_event(event: Any) -> None:
        if metadata := value_at(event, "metadata"):
            response.update(metadata, done=True)

    return _harmless(on_event)


@dataclass(frozen=True, slots=True)
class _Run:
    """A LangChain model at work."""

    meter: Meter
    earlier_calls: int
    model_class: str
    metadata: Mapping[str, Any]


class _Callbacks:
    """A nested step inherits the handlers of the outer ones, so several may hear of one run."""

    run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def __deepcopy__(self, memo: object) -> "_Callbacks":
        return self

    @_harmless
    def on_llm_start(
        self, serialized: Any, prompts: Any, *, run_id: UUID, metadata: Any = None, **_: Any
    ) -> None:
        watch_clients()  # A node may import its client.
        meter, name = current_meter.get() or self._meter, str(value_at(serialized, "id"))
        other = meter.langchain_runs.get(run_id)
        if not (other and other.meter.depth >= meter.depth):
            meter.langchain_runs[run_id] = _Run(meter, len(meter.calls), name, metadata or {})

    on_chat_model_start = on_llm_start

    @_harmless
    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        if (run := self._meter.langchain_runs.pop(run_id, None)) and (reply := _reply(response)):
            _count(run, reply)

    @_harmless
    def on_llm_error(self, error: Any, *, run_id: UUID, response: Any = None, **_: Any) -> None:
        # A stream that broke off may have told its counts.
        run = self._meter.langchain_runs.pop(run_id, None)
        if run and response and counts_holder(reply := _reply(response)):
            _count(run, reply)


def _langchain_handler() -> Any:
    meter = current_meter.get()
    if meter and not meter.langchain_handler:
        meter.langchain_handler = model_clients.handler_class(_Callbacks)(meter)
    return meter and meter.langchain_handler


def _reply(result: Any) -> dict[str, Any]:
    """Each of several candidates bears the counts of the whole request, so the first will do."""
    first = next((each for candidates in result.generations for each in candidates), None)
    message = fields_of(getattr(first, "message", None))
    metadata = {**(result.llm_output or {}), **message.get("response_metadata", {})}
    return {**message, "response_metadata": metadata}


def _count(run: _Run, reply: Mapping[str, Any]) -> None:
    meter, id = run.meter, response_id(reply)
    own, *others = read_usage(reply)
    meter.know(id, own)
    if is_from_cache(reply):
        return
    own = replace(
        own,
        model=own.model or run.metadata.get("ls_model_name"),
        provider=own.provider or run.metadata.get("ls_provider"),
    )
    if call := _reported(run, reply):
        call.id, call.done = id or call.id, True
        call.by_langchain = call.by_langchain or run.model_class
        if not call.passes[0].counts:
            call.passes = [replace(own, model=call.passes[0].model), *others]
        meter.changed(call)
    elif own.counts:
        meter.add([own, *others], id=id, by_langchain=run.model_class)


def _reported(run: _Run, reply: Mapping[str, Any]) -> Call | None:
    """The call that the model's own client, or a model that it wraps, has reported meanwhile.

    Mixing up two calls that overlap does no harm, since each keeps its own counts.
    """
    usage = read_usage(reply)[0]
    ids = {response_id(reply), value_at(reply, "response_metadata.id")} - {None}
    provider = str(usage.provider or run.metadata.get("ls_provider"))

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
