"""Enforces an app's `langgraph_sdk.Auth`, which itself only collects handlers."""

import asyncio
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from langgraph_sdk import Auth
from starlette.authentication import AuthCredentials
from starlette.exceptions import HTTPException
from starlette.requests import Request

from stepstore.api_rows.documents import Documents
from stepstore.api_rows.records import Terms
from stepstore.errors import ConfigurationError
from stepstore.server.errors import ForbiddenError
from stepstore.server.reading import json_of
from stepstore.server.users import User
from stepstore.upstream import agent_server

_IN_SCOPE = "stepstore.user"
_ARGUMENTS = (
    *("request", "scope", "body", "path", "method", "path_params", "query_params"),
    *("headers", "authorization"),
)


@dataclass(frozen=True, slots=True)
class Caller:
    """Whoever asks. Without an `auth`, that is nobody in particular, who may do anything."""

    documents: Documents
    auth: Auth | None = None
    user: User | None = None
    as_returned: Any = None
    """The user as the app's handlers get it."""

    async def filter_for(self, resource: Any, action: Any, value: Any) -> Mapping[str, Any]:
        """Raises unless the action is allowed. The handler may change `value`."""
        handler = self.auth and agent_server.handler_for(self.auth, resource, action)
        if not (handler and self.user):
            return {}
        context = Auth.types.AuthContext(self.user.permissions, self.as_returned, resource, action)
        try:
            verdict = await handler(ctx=context, value=value)
        except AssertionError as error:
            raise ForbiddenError(str(error) or "Forbidden") from None
        if verdict is False:
            raise ForbiddenError(f"This user may not do this: {resource}.{action}.")
        if verdict is None or verdict is True:
            return {}
        if not isinstance(verdict, Mapping):
            raise ConfigurationError(f"{handler.__name__} must return None, a bool or a filter.")
        return verdict

    async def allow(self, resource: str, action: str, value: Any) -> Terms:
        """The same, as the terms that a row must have for the action to reach it."""
        terms = []
        for key, wanted in (await self.filter_for(resource, action, value)).items():
            has_operators = isinstance(wanted, Mapping) and any(k[:1] == "$" for k in wanted)
            for operator, operand in wanted.items() if has_operators else [("$eq", wanted)]:
                if key.startswith("$") or operator not in ("$eq", "$contains"):
                    raise ConfigurationError(
                        f"The filter for {resource}.{action} has an operator other than $eq and "
                        "$contains."
                    )
                if operator == "$eq":
                    terms += self.documents.equal_to({key: operand})
                else:
                    items = operand if isinstance(operand, list | tuple) else [operand]
                    terms += self.documents.containing({key: items})
        return terms


async def authenticate(auth: Auth, request: Request) -> tuple[User, Any]:
    """The user, and the same for the app's own code. A request is authenticated only once."""
    if _IN_SCOPE not in request.scope:
        function = agent_server.authenticator(auth)
        arguments = {name: await _argument(name, request) for name in _parameters(function)}
        try:
            if inspect.iscoroutinefunction(function):
                returned = function(**arguments)
            else:
                returned = await asyncio.to_thread(function, **arguments)
            returned = await returned if inspect.isawaitable(returned) else returned
        except AssertionError as error:
            raise HTTPException(401, str(error) or None) from None
        if not returned or not (user := User.of(returned)).is_authenticated:
            raise HTTPException(401)
        own = user if isinstance(returned, str | Mapping) else returned
        request.scope[_IN_SCOPE] = user, own
        request.scope.update(user=own, auth=AuthCredentials(user.permissions))
    found: tuple[User, Any] = request.scope[_IN_SCOPE]
    return found


@cache
def _parameters(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    for each in parameters:
        is_variadic = each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if each.name not in _ARGUMENTS and each.default is each.empty and not is_variadic:
            raise ConfigurationError(
                f"@auth.authenticate asks for {each.name!r}. It can have {', '.join(_ARGUMENTS)}."
            )
    return [each.name for each in parameters if each.name in _ARGUMENTS]


async def _argument(name: str, request: Request) -> Any:
    match name:
        case "request":
            return request
        case "body":
            return await json_of(request)
        case "path":
            return request.scope["path"]
        case "headers":
            return dict(request.scope["headers"])
        case "query_params":
            return dict(request.query_params)
        case "authorization":
            return request.headers.get("authorization")
    return getattr(request, name)
