"""Posts a run that has ended, only to the hosts that the app lists."""

import asyncio
import os
import re
from datetime import UTC, datetime
from typing import Any

import httpx

from stepstore.errors import UnavailableError
from stepstore.server.config import mistake
from stepstore.server.errors import InvalidError
from stepstore.server.json_values import dumps
from stepstore.server.loading import App
from stepstore.web.access import is_loopback

_VARIABLE = re.compile(r"\$\{\{\s*env\.(\w+)\s*\}\}")
_SECONDS = 20
_WORTH_A_RETRY = (408, 425, 429)


class Webhooks:
    def __init__(self, app: App) -> None:
        self._rules = app.config.webhooks.url
        self._domains = [each.lower() for each in self._rules.allowed_domains]
        self._is_off = app.config.http.disable_webhooks
        self._headers = {"Content-Type": "application/json"} | {
            name: _VARIABLE.sub(lambda found: _variable(app, found[1]), text)
            for name, text in app.config.webhooks.headers.items()
        }

    def check(self, given: str) -> httpx.URL:
        """It is read by the same parser that sends to it."""
        rules = self._rules
        try:
            url = httpx.URL(given)
        except httpx.InvalidURL as error:
            raise InvalidError(f"The webhook is not a URL: {error}.") from None
        port = url.port or (443 if url.scheme == "https" else 80)
        refusals = {
            "`http.disable_webhooks` is set": self._is_off,
            "it is not an absolute http or https URL": url.scheme not in ("http", "https"),
            "`webhooks.url.allowed_domains` does not list its host": not self._is_listed(url.host),
            "`webhooks.url.require_https` is set": rules.require_https and url.scheme != "https",
            "`webhooks.url.allowed_ports` does not list its port": port
            not in (rules.allowed_ports or [port]),
            "`webhooks.url.disable_loopback` is set": rules.disable_loopback
            and is_loopback(url.host),
            "it is longer than `webhooks.url.max_url_length`": len(given) > rules.max_url_length,
        }
        for reason, applies in refusals.items():
            if applies:
                raise InvalidError(f"The webhook is refused, since {reason}.")
        return url

    async def send(self, given: str, run: dict[str, Any]) -> None:
        """Raises UnavailableError if another try may help. It follows no redirect."""
        url, body = self.check(given), dumps(run | {"webhook_sent_at": datetime.now(UTC)})
        try:
            async with (
                asyncio.timeout(_SECONDS),
                httpx.AsyncClient(follow_redirects=False, timeout=None) as client,
                client.stream("POST", url, content=body, headers=self._headers) as response,
            ):
                status = response.status_code
        except (httpx.TransportError, TimeoutError) as error:
            raise UnavailableError(f"{url.host} did not answer: {type(error).__name__}.") from None
        if not response.is_success:
            kind = UnavailableError if status >= 500 or status in _WORTH_A_RETRY else InvalidError
            raise kind(f"{url.host} answered the webhook with {status}.")

    def _is_listed(self, host: str) -> bool:
        return bool(host) and any(
            host.endswith(each[1:]) if each.startswith("*.") else host == each
            for each in self._domains
        )


def _variable(app: App, name: str) -> str:
    prefix = app.config.webhooks.env_prefix
    if not name.startswith(prefix) or name not in os.environ:
        problem = f"uses the variable {name}. It must be set, and start with {prefix!r}"
        raise mistake(app.file, "webhooks.headers", problem)
    return os.environ[name]
