"""The viewer and the codec server, as one ASGI app. Needs the `web` extra."""

from stepstore.web.app import create_app

__all__ = ["create_app"]
