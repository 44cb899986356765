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
from types import SimpleNamespace
from typing import Any

from stepstore.errors import ConfigurationError
from stepstore.upstream import patch, table

logger = logging.getLogger("stepstore")

PLACEHOLDER_ID = "__fake_id__"
"""The OpenAI Agents SDK gives this id to the items and streams of a Chat Completions model."""

OnConverse = Callable[[str, Mapping[str, Any]], Callable[[Any], None] | None]

_unpatched = {
    "openai._base_client": table.OPENAI,
    "anthropic._base_client": table.ANTHROPIC,
    "botocore.client": table.BOTOCORE,
    "aiobotocore.client": table.AIOBOTOCORE,
}
"""By the module whose import makes each matter."""


def watch(
    langchain_handler: Callable[[], Any],
    on_http_data: Callable[[str, Any, Any], None],
    on_converse: OnConverse,
    *,
    patch_clients: bool,
) -> None:
    """LangChain's hook is public and replaces nothing, so it is registered in any case."""
    if "langchain_core.callbacks.manager" in sys.modules:
        _add_to_every_run(langchain_handler)

    def replacement(provider: str, attribute: str, original: Any) -> Any:
        if attribute == "_process_response_data":
            return _showing_data(original, partial(on_http_data, provider))
        return _then(original, partial(_show_converse, on_converse))

    for name, feature in list(_unpatched.items()) if patch_clients else ():
        if name in sys.modules:
            import_module(name)  # Waits for a thread that is still importing it.
            try:
                patch(feature, partial(replacement, name.partition(".")[0]))
            except ConfigurationError:
                logger.warning("%s has changed, so tokens may be missed. Upgrade stepstore.", name)
            _unpatched.pop(name, None)


@cache
def _add_to_every_run(handler: Callable[[], Any]) -> None:
    register = import_module("langchain_core.tracers.context").register_configure_hook
    register(
        SimpleNamespace(get=handler), inheritable=True
    )  # Of a ContextVar, it only calls `get`.


@cache
def handler_class(methods: type) -> type:
    base = import_module("langchain_core.callbacks").BaseCallbackHandler
    return type("StepstoreMeter", (methods, base), {})


def _showing_data(process: Callable[..., Any], on_data: Callable[[Any, Any], None]) -> Any:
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
