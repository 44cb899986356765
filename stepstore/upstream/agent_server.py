"""What LangGraph's SDK leaves for a server to read or make, under private names."""

from collections.abc import Callable
from typing import Any

from stepstore.upstream import module


def authenticator(auth: Any) -> Any:
    return auth._authenticate_handler


def handler_for(auth: Any, resource: str, action: str) -> Callable[..., Any] | None:
    """The most specific one."""
    keys = (resource, action), (resource, "*"), ("*", action)
    found = next(filter(None, map(auth._handlers.get, keys)), auth._global_handlers)
    return found[-1] if found else None


def server_runtime(access: str, user: Any, store: Any, context: Any) -> Any:
    """What a graph factory may ask for."""
    runtime = module("langgraph_sdk.runtime")
    if access == "threads.create_run":
        return runtime._ExecutionRuntime(
            access_context=access, user=user, store=store, context=context
        )
    return runtime._ReadRuntime(access_context=access, user=user, store=store)
