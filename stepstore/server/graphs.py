"""Gives an app's graphs the Store, and its factories what they ask for."""

import copy
import dataclasses
import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, get_args, get_type_hints

from langchain_core.runnables import Runnable
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from pydantic import BaseModel

from stepstore.errors import ConfigurationError
from stepstore.graphs.runner.catalog import entered
from stepstore.server.config import mistake
from stepstore.server.loading import App
from stepstore.store import Stepstore
from stepstore.upstream import agent_server

FOR_FACTORY = "stepstore_runtime"
"""The key of `configurable` that tells a factory why it is called, and with which context."""


def memories_of(store: Stepstore, app: App, namespace: str) -> Any:
    index: Any = app.index
    ttl: Any = app.config.store.ttl
    try:
        return store.memories(namespace=namespace, index=index, ttl=ttl)
    except Exception as error:  # Making the embeddings runs a provider's code.
        raise mistake(app.file, "store", f"cannot be used: {error}") from error


def with_store(app: App, memories: BaseStore) -> dict[str, Any]:
    """The graphs as `store.graphs` takes them."""
    graphs = {}
    for name, graph in app.graphs.items():
        if isinstance(graph, StateGraph | Pregel):
            graphs[name] = _with_store(graph, memories)
        elif callable(graph) and not isinstance(graph, Runnable):
            graphs[name] = _factory(graph, memories)
        else:
            problem = f"names a {type(graph).__name__}. Name a graph, or a function that makes one"
            raise mistake(app.file, f"graphs.{name}", problem)
    return graphs


def context_for(schema: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that the class would refuse."""
    if isinstance(schema, type) and dataclasses.is_dataclass(schema):
        known = {each.name for each in dataclasses.fields(schema) if each.init}
    elif isinstance(schema, type) and issubclass(schema, BaseModel):
        known = {
            name
            for key, field in schema.model_fields.items()
            for name in (key, field.alias)
            if name
        }
        known |= given.keys() if schema.model_config.get("extra") == "allow" else set()
    else:
        return dict(given)
    return {key: value for key, value in given.items() if key in known}


def _with_store(graph: Any, memories: BaseStore) -> Any:
    graph = graph.compile() if isinstance(graph, StateGraph) else graph
    if isinstance(graph, Pregel):
        graph = copy.copy(graph)
        graph.store = memories
    return graph


def _factory(make: Callable[..., Any], memories: BaseStore) -> Callable[..., Any]:
    parameters = list(inspect.signature(make).parameters.values())
    is_runtime = [p.name == "runtime" or "ServerRuntime" in str(p.annotation) for p in parameters]
    context_class = None
    with suppress(Exception):  # An annotation may name what only a type checker imports.
        (context_class,) = get_args(get_type_hints(make)[parameters[is_runtime.index(True)].name])

    def runtime_for(configurable: Mapping[str, Any]) -> Any:
        access, context = configurable.get(FOR_FACTORY) or ("threads.create_run", None)
        is_class = dataclasses.is_dataclass(context_class) or hasattr(context_class, "model_fields")
        if context_class and is_class and access == "threads.create_run":
            context = context_class(**context_for(context_class, context or {}))
        user = configurable.get("langgraph_auth_user")
        return agent_server.server_runtime(access, user, memories, context)

    @asynccontextmanager
    async def open_graph(config: Any) -> AsyncIterator[Any]:
        given, has_config = inspect.signature(make).bind_partial(), False
        for each, wants_runtime in zip(parameters, is_runtime, strict=True):
            if wants_runtime:
                given.arguments[each.name] = runtime_for(config["configurable"])
            elif each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
                continue
            elif not has_config:
                given.arguments[each.name], has_config = config, True
            elif each.default is each.empty:
                raise ConfigurationError(
                    f"A graph's factory asks for {each.name!r}. It can have a config and a "
                    "ServerRuntime."
                )
        async with AsyncExitStack() as stack:
            yield _with_store(await entered(stack, make(*given.args, **given.kwargs)), memories)

    return open_graph
