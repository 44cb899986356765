"""Puts a server further away."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


@asynccontextmanager
async def delayed(url: str, seconds: float) -> AsyncIterator[str]:
    """Yields the URL of a proxy that holds each request up for this long."""
    port = urlsplit(url).port

    async def pipe(
        reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float
    ) -> None:
        with suppress(OSError):
            while data := await reader.read(2**24):
                await asyncio.sleep(delay)
                writer.write(data)
        writer.close()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
        await asyncio.gather(pipe(reader, requests, seconds), pipe(answers, writer, 0))

    server = await asyncio.start_server(serve, "127.0.0.1", 0, limit=2**24)
    try:
        yield url.replace(f":{port}/", f":{server.sockets[0].getsockname()[1]}/")
    finally:
        server.close()
