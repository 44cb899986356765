"""Reads a request's JSON, path and query, within limits. Its JSON only ever becomes plain data."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar, get_origin
from uuid import UUID

import meteorjson
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from stepstore._util.concurrency import compute
from stepstore.server.errors import InvalidError

M = TypeVar("M", bound=BaseModel)

LARGEST_BODY = 25 * 1024 * 1024
DEEPEST_BODY = 100


def limited(scope: Scope, receive: Receive) -> Receive:
    """Reading a body that is too large raises, before the rest of it has come."""
    declared = dict(scope["headers"]).get(b"content-length", b"0")
    is_too_large, size = declared.isdigit() and int(declared) > LARGEST_BODY, 0

    async def receive_some() -> Message:
        nonlocal size
        if not is_too_large:
            message = await receive()
            if (size := size + len(message.get("body", b""))) <= LARGEST_BODY:
                return message
        raise InvalidError(f"The body is larger than {LARGEST_BODY:,} bytes, the limit.")

    return receive_some


async def json_of(request: Request) -> Any:
    data = await request.body()
    return await compute(len(data), _parsed, data) if data else {}


async def body_of(request: Request, model: type[M]) -> M:
    return checked(model, await json_of(request))


def query_of(request: Request, model: type[M]) -> M:
    """Clients send a list as a repeated parameter, or as JSON, and nothing as an empty one."""
    given: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if values := [each for each in request.query_params.getlist(name) if each]:
            given[name] = values[-1]
            if get_origin(field.annotation) is list:
                given[name] = values
                with suppress(ValueError):
                    given[name] = meteorjson.loads(values[0])
    return checked(model, given)


def id_in(request: Request, name: str) -> UUID:
    try:
        return UUID(request.path_params[name])
    except ValueError:
        raise InvalidError(f"Invalid {name}: it must be a UUID.") from None


def checked(model: type[M], given: Any) -> M:
    if not isinstance(given, Mapping):
        raise InvalidError("The body must be a JSON object.")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise InvalidError(" ".join(map(_problem, error.errors()[:3]))) from None


def _problem(problem: Any) -> str:
    place = ".".join(map(str, problem["loc"]))[:200]
    if problem["type"] == "extra_forbidden":
        return f"The option `{place}` is not supported."
    message = problem["ctx"]["error"] if problem["type"] == "value_error" else problem["msg"]
    return f"`{place}`: {message}." if place else f"{message}."


def _parsed(data: bytes) -> Any:
    try:
        value = meteorjson.loads(data)
    except ValueError as error:
        raise InvalidError(f"The body is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(DEEPEST_BODY + 1):
        if not (level := [each for each in level if type(each) in (dict, list)]):
            return value
        level = [item for each in level for item in (each.values() if type(each) is dict else each)]
    raise InvalidError(f"The body is nested deeper than {DEEPEST_BODY} levels, the limit.")
