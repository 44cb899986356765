"""Makes a graph's call out of a request. A caller sets no key that says who or where it is."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any
from uuid import UUID

from langgraph.types import Command, Send

from stepstore.graphs.config import normalized
from stepstore.server import bodies
from stepstore.server.assistants import Assistant
from stepstore.server.config import HeadersSection
from stepstore.server.users import User

# They are dropped and not refused, since a RemoteGraph in a node passes its own run's along.
_RESERVED = re.compile(
    r"(__|langgraph_auth_|stepstore_).*|(thread|run|graph|assistant|task)_id|checkpoint_(ns|map)",
    re.DOTALL,
)


def without_reserved(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if not _RESERVED.fullmatch(key)}


def from_headers(rules: HeadersSection, headers: Mapping[str, str]) -> dict[str, str]:
    def is_among(name: str, patterns: list[str]) -> bool:
        return any(fnmatchcase(name, each.lower()) for each in patterns)

    return {
        name: value
        for name, value in (headers.items() if rules.includes else ())
        if is_among(name, rules.includes) and not is_among(name, rules.excludes)
    }


def config_for(
    assistant: Assistant,
    user: User | None,
    *,
    thread: UUID | None = None,
    run: UUID | None = None,
    config: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the context, over the assistant's. Each has the other's keys too."""
    below, above = normalized(assistant.config), normalized(config)
    over_context = assistant.context | above["configurable"] | dict(context or {})
    over_config = below["configurable"] | dict(context or {}) | above["configurable"]
    settings = without_reserved(below["configurable"] | over_context)
    settings.pop("checkpoint_id", None)
    ids = {"graph_id": assistant.graph_id, "assistant_id": str(assistant.assistant_id)}
    ids |= {key: str(id) for key, id in {"thread_id": thread, "run_id": run}.items() if id}
    if user:
        ids["user_id"] = user.identity
        settings |= {"user_id": user.identity} if "user_id" in settings else {}
    configurable = without_reserved({**assistant.context, **over_config, **(headers or {})})
    configurable.pop("checkpoint_id", None)
    configurable = {"user_id": "", **configurable, **ids}
    configurable |= {
        "langgraph_auth_user": user,
        "langgraph_auth_user_id": user.identity if user else "",
        "langgraph_auth_permissions": user.permissions if user else [],
    }
    noted = below.get("metadata", {}) | above.get("metadata", {}) | dict(metadata or {})
    merged = below | above | {"configurable": configurable, "run_id": run}
    merged.pop("callbacks", None)
    return merged | {"metadata": without_reserved(noted) | ids}, settings


def command_of(given: bodies.Command) -> Command[Any]:
    targets = given.goto if isinstance(given.goto, list) else [given.goto]
    goto = [each if isinstance(each, str) else Send(each.node, each.input) for each in targets]
    update = given.update
    if isinstance(update, list) and all(map(_is_pair, update)):
        update = list(map(tuple, update))
    return Command(goto=goto, update=update, resume=given.resume)


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)
