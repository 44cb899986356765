"""Loopback proxies that stand in front of a real server and inject faults."""

import asyncio
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web
from yarl import URL

from stepstore.local.process import HOST

_HOP_HEADERS = {"connection", "expect", "transfer-encoding"}


class TcpProxy:
    """Passes bytes to the loopback port `target`, which may be changed for new connections."""

    def __init__(self, target):
        self.target = target
        self._writers = set()
        self._silenced = set()
        self._refusing = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    def silence(self):
        """The connections open now pass nothing more, not even their end."""
        self._silenced |= self._writers

    @contextmanager
    def cut(self):
        """Drop the open connections, and every new one."""
        self._refusing = True
        for writer in self._writers:
            writer.transport.abort()
        try:
            yield
        finally:
            self._refusing = False

    async def _serve(self, reader, writer):
        if self._refusing:
            writer.transport.abort()
            return
        self._writers.add(writer)  # Before the wait, or a cut during it would miss this one.
        far_reader, far_writer = await asyncio.open_connection(HOST, self.target)
        self._writers.add(far_writer)
        await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._silenced:
                    writer.write(data)
                    await writer.drain()
        if writer not in self._silenced:
            writer.close()


def s3_error(status, code):
    text = f"<Error><Code>{code}</Code><Message>Injected by the proxy</Message></Error>"
    return web.Response(status=status, text=text, content_type="application/xml")


class S3Proxy:
    """Passes requests to the endpoint `target`, unless `fault(request)` answers in its place."""

    def __init__(self, target):
        self.target = target
        self.fault = None
        self.port = 0

    @property
    def endpoint(self):
        return f"http://{HOST}:{self.port}"

    async def __aenter__(self):
        self._client = aiohttp.ClientSession(auto_decompress=False)
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()
        await self._client.close()

    async def start(self):
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, self.port).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self):
        """Cut the open connections and refuse new ones."""
        await self._runner.cleanup()

    async def forward(self, request, body=None):
        # The Host header goes along unchanged, because the signature covers it.
        headers = _end_to_end(request.headers)
        headers.pop("Content-Length", None)
        async with self._client.request(
            request.method,
            URL(self.target + request.raw_path, encoded=True),
            headers=headers,
            data=body or await request.read(),
            skip_auto_headers=["Content-Type"],
        ) as answer:
            return web.Response(
                status=answer.status, headers=_end_to_end(answer.headers), body=await answer.read()
            )

    async def _serve(self, request):
        try:
            await request.read()
        except ConnectionError:  # The client was killed.
            return s3_error(400, "IncompleteBody")
        answer = await self.fault(request) if self.fault else None
        return await self.forward(request) if answer is None else answer


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_HEADERS}
