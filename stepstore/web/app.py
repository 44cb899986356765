"""Puts the pages and the codec server behind the access checks."""

from collections.abc import Iterable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware

from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.store import Stepstore
from stepstore.web.access import REVEALS, Guard, Rules, origin_of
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
        raise ConfigurationError(REVEALS)

    async def reveals() -> bool:
        return store.hides_content or await store.namespace_hides_content()

    callers = [*_several(origins), *([temporal_ui] if temporal_ui else [])]
    rules = Rules(
        token=token or None,
        hosts=frozenset(host.lower().strip("[]") for host in _several(hosts)),
        origins=frozenset(map(origin_of, callers)),
        behind_login=behind_login,
        reveals=reveals,
    )
    rules.check()
    pages = Pages(store, temporal_ui)
    return Starlette(
        routes=[*pages.routes(), *CodecServer(store, has_token=bool(token)).routes()],
        middleware=[Middleware(Guard, rules=rules)],
        exception_handlers={StepstoreError: pages.problem, HTTPException: pages.problem},
    )


def _several(values: Iterable[str]) -> Iterable[str]:
    return [values] if isinstance(values, str) else values
