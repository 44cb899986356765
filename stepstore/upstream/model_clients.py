"""The private names of model clients, and the patches that let us see their responses.

A patch changes no request and no response. A client is patched once the program has imported it,
and one that lacks its names is left alone: LangChain's callback and steps' results still count.
"""

import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from importlib import import_module
from threading import Lock
from types import SimpleNamespace
from typing import Any

logger = logging.getLogger("stepstore")

PLACEHOLDER_ID = "__fake_id__"
"""The OpenAI Agents SDK gives this id to the items and streams of a Chat Completions model."""
_PATCHED = {
    "langchain_core.callbacks.manager": "langchain_core.tracers.context:register_configure_hook",
    "openai._base_client": "openai._base_client:BaseClient._process_response_data",
    "anthropic._base_client": "anthropic._base_client:BaseClient._process_response_data",
    "botocore.client": "botocore.client:BaseClient._make_api_call",
    "aiobotocore.client": "aiobotocore.client:AioBaseClient._make_api_call",
}
"""By the module whose import makes each matter."""
PRIVATE_NAMES = {
    "model calls": (
        *(name for name in _PATCHED.values() if "Aio" not in name),  # That one overrides the other.
        "botocore.eventstream:EventStream._parse_event",
    ),
}

OnConverse = Callable[[str, Mapping[str, Any]], Callable[[Any], None] | None]

_unpatched = set(_PATCHED)
_lock = Lock()


def watch(
    langchain_handler: Callable[[], Any],
    on_http_data: Callable[[str, Any, Any], None],
    on_converse: OnConverse,
    *,
    patch_clients: bool,
) -> None:
    """LangChain's hook is public and replaces nothing, so it is registered in any case."""
    for name in [name for name in tuple(_unpatched) if name in sys.modules]:
        if not (patch_clients or name.startswith("langchain_core")):
            continue
        module_name, _, path = _PATCHED[name].partition(":")
        module = import_module(module_name)  # Waits for a thread that is still importing it.
        class_name, _, attribute = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        with _lock:
            if name not in _unpatched:
                continue
            original = getattr(owner, attribute, None)
            if original is None:
                logger.warning("%s is gone, so tokens may be missed. Upgrade stepstore.", path)
            elif attribute == "register_configure_hook":
                # It asks for a ContextVar, but only ever calls `get`.
                original(SimpleNamespace(get=langchain_handler), inheritable=True)
            elif attribute == "_process_response_data":
                on_data = partial(on_http_data, name.partition(".")[0])
                setattr(owner, attribute, _showing_data(original, on_data))
            else:
                setattr(owner, attribute, _then(original, partial(_show_converse, on_converse)))
            _unpatched.remove(name)


@cache
def handler_class(methods: type) -> type:
    base = import_module("langchain_core.callbacks").BaseCallbackHandler
    return type("StepstoreMeter", (methods, base), {})


def _showing_data(process: Callable[..., Any], on_data: Callable[[Any, Any], None]) -> Any:
    @wraps(process)
    def show_and_process(client: Any, *args: Any, **kwargs: Any) -> Any:
        on_data(kwargs.get("data"), kwargs.get("response"))
        return process(client, *args, **kwargs)

    return show_and_process


def _show_converse(on_converse: OnConverse, reply: Any, *args: Any) -> None:
    if len(args) == 3 and args[1] in ("Converse", "ConverseStream"):
        on_event, stream = on_converse(args[2].get("modelId"), reply), reply.get("stream")
        if on_event and hasattr(stream, "_parse_event"):
            stream._parse_event = _then(stream._parse_event, lambda event, *_: on_event(event))


def _then(function: Callable[..., Any], after: Callable[..., None]) -> Callable[..., Any]:
    """`after` gets each result, and then the positional arguments."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        after(result := function(*args, **kwargs), *args)
        return result

    @wraps(function)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        after(result := await function(*args, **kwargs), *args)
        return result

    return acall if inspect.iscoroutinefunction(function) else call
