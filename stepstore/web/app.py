"""Puts the pages and the codec server behind the access checks."""

from collections.abc import Iterable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException

from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.store import Stepstore
from stepstore.web.access import HIDDEN_CONTENT_NEEDS_TOKEN, AccessRules, checked_hosts, origin_of
from stepstore.web.codec import CodecServer
from stepstore.web.pages import Pages


def create_app(
    store: Stepstore,
    *,
    token: str | None = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    temporal_ui: str | None = None,
    behind_login: bool = False,
) -> Starlette:
    """The viewer of a store's namespace. The caller opens and closes the store.

    `hosts` are the names that it answers to besides loopback, and `origins` the sites that may
    call it besides `temporal_ui`. `behind_login` says that the surrounding app checks who is asking.
    """
    if store.hides_content and not token:
        raise ConfigurationError(HIDDEN_CONTENT_NEEDS_TOKEN)

    async def shows_hidden_content() -> bool:
        return store.hides_content or await store.namespace_hides_content()

    callers = [*_as_list(origins), *([temporal_ui] if temporal_ui else [])]
    rules = AccessRules(
        token=token or None,
        hosts=checked_hosts(hosts),
        origins=frozenset(map(origin_of, callers)),
        behind_login=behind_login,
        database=store._parts.database,
        shows_hidden_content=shows_hidden_content,
    )
    pages = Pages(store, temporal_ui, has_token=bool(token))
    return Starlette(
        routes=[*pages.routes(), *CodecServer(store, has_token=bool(token)).routes()],
        middleware=list(rules.middleware()),
        exception_handlers={StepstoreError: pages.problem, HTTPException: pages.problem},
    )


def _as_list(values: Iterable[str]) -> Iterable[str]:
    return [values] if isinstance(values, str) else values
