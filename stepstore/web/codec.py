"""The codec server, through which Temporal's UI and CLI read offloaded and encoded payloads."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial

from google.protobuf import json_format
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.sdk.v1 import ExternalStorageReference
from temporalio.converter import (
    DataConverter,
    DefaultPayloadConverter,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    WithSerializationContext,
)

from stepstore._util.json_text import to_json
from stepstore._util.text import first_line, human_bytes, printable
from stepstore.errors import ClaimError, ConfigurationError, StepstoreError, TooLargeError
from stepstore.graph_runs.payloads import MAGIC
from stepstore.storage_driver.claims import REFERENCE_TYPE, marked_reference
from stepstore.storage_driver.codecs import CODEC_SETTING
from stepstore.store import Stepstore
from stepstore.upstream import temporal as upstream
from stepstore.web.access import HIDDEN_CONTENT_NEEDS_TOKEN
from stepstore.web.errors import status_and_message

# Temporal's own messages stop at 4 MB, and base64 adds a third.
LARGEST_REQUEST = 16_000_000
# A few short references can name far more than that.
LARGEST_ANSWER = 256_000_000
MOST_PAYLOADS = 10_000

_USUAL_ENCODINGS = {
    each.encoding.encode() for each in DefaultPayloadConverter.default_encoding_payload_converters
}

Endpoint = Callable[[Request, DataConverter, Payload], Awaitable[list[Payload]]]


class CodecServer:
    def __init__(self, store: Stepstore, *, has_token: bool) -> None:
        self._store = store
        self._has_token = has_token

    def routes(self) -> list[Route]:
        endpoints = {"/encode": _encode, "/decode": _decode, "/download": _download}
        return [
            Route(path, partial(self._answer, endpoint), methods=["POST"])
            for path, endpoint in endpoints.items()
        ]

    async def _answer(self, endpoint: Endpoint, request: Request) -> Response:
        converter, answer, size = self._store.data_converter, Payloads(), 0
        try:
            # A reference names no namespace, so it can lead to any namespace's content.
            if not self._has_token and any(n.redact for n in await self._store.namespaces()):
                raise HTTPException(403, HIDDEN_CONTENT_NEEDS_TOKEN)
            for payload in await _read(request):
                if size > LARGEST_ANSWER:
                    raise TooLargeError("The answer is too large. Ask for fewer payloads at once.")
                results = await endpoint(request, converter, payload)
                if endpoint is not _encode:
                    results = [await self._readable(each) for each in results]
                size += sum(len(each.data) for each in results)
                answer.payloads.extend(results)
        except (StepstoreError, HTTPException) as error:
            status, message = status_and_message(error)
            return PlainTextResponse(printable(message), status)
        fields = await asyncio.to_thread(json_format.MessageToDict, answer)
        body = await asyncio.to_thread(json.dumps, {"payloads": [], **fields})
        return Response(body, media_type="application/json")

    async def _readable(self, payload: Payload) -> Payload:
        """What `store.graphs` sends is binary, and names its large values. People want JSON."""
        if not (data := payload.data).startswith(MAGIC):
            return payload
        try:
            plain = await self._store.history.readable(data)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ClaimError("A payload of a graph is malformed.") from error
        text = await asyncio.to_thread(to_json, plain)
        return Payload(metadata={"encoding": b"json/plain"}, data=text.encode())


async def _read(request: Request) -> list[Payload]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_REQUEST:
            raise TooLargeError(f"A request is at most {human_bytes(LARGEST_REQUEST)}.")
    try:
        fields = json.loads(body)
        # Protobuf's JSON leaves an empty list out.
        listed = fields["payloads"] if fields != {} else []
        if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
            raise TypeError("payloads is not a list of objects")
        if len(listed) > MOST_PAYLOADS:
            raise TooLargeError(f"A request has at most {MOST_PAYLOADS:,} payloads.")
        return list(json_format.ParseDict(fields, Payloads(), ignore_unknown_fields=True).payloads)
    except (ValueError, TypeError, KeyError, RecursionError, json_format.Error) as error:
        raise HTTPException(
            400, f'The body is not JSON like {{"payloads": [...]}}: {first_line(error)[:200]}.'
        ) from error


async def _encode(request: Request, converter: DataConverter, payload: Payload) -> list[Payload]:
    codec = converter.payload_codec
    if isinstance(codec, WithSerializationContext):
        raise ConfigurationError(
            "The codec picks its key by workflow, and a codec request names no workflow."
        )
    return await codec.encode([payload]) if codec else [payload]


async def _decode(request: Request, converter: DataConverter, payload: Payload) -> list[Payload]:
    reference = await _reference(converter, payload)
    if reference is None:
        return await _decoded(converter, payload)
    if request.query_params.get("preserveStorageRefs", "").lower() == "true":
        return [reference]
    return await _decoded(converter, await _retrieve(converter, reference))


async def _download(request: Request, converter: DataConverter, payload: Payload) -> list[Payload]:
    reference = await _reference(converter, payload)
    if reference is None:
        raise HTTPException(400, "/download takes only references to external storage.")
    return await _decoded(converter, await _retrieve(converter, reference))


def _is_reference(payload: Payload) -> bool:
    encoding = payload.metadata.get("encoding")
    return encoding == upstream.LEGACY_REFERENCE_ENCODING or (
        encoding == b"json/protobuf" and payload.metadata.get("messageType") == REFERENCE_TYPE
    )


async def _reference(converter: DataConverter, payload: Payload) -> Payload | None:
    """The payload as a plain reference, if it is one. The SDK can pass those through the codec."""
    if _is_reference(payload):
        return payload
    if not (marked := marked_reference(payload)):
        return None
    for plain in await _decoded(converter, marked):
        if _is_reference(plain):
            del plain.external_payloads[:]
            plain.external_payloads.extend(payload.external_payloads)
            return plain
    raise ClaimError(f"An encoded reference cannot be decoded. Check {CODEC_SETTING}.")


async def _retrieve(converter: DataConverter, payload: Payload) -> Payload:
    try:
        fields = json.loads(payload.data)
        if payload.metadata["encoding"] == upstream.LEGACY_REFERENCE_ENCODING:
            fields = {"driver_name": fields["driver_name"], **fields["driver_claim"]}
        reference = json_format.ParseDict(
            fields, ExternalStorageReference(), ignore_unknown_fields=True
        )
    except (ValueError, TypeError, KeyError, RecursionError, json_format.Error) as error:
        raise ClaimError("A reference to external storage is malformed.") from error
    for driver in converter.external_storage.drivers if converter.external_storage else ():
        if driver.name() == reference.driver_name:
            claim = StorageDriverClaim(dict(reference.claim_data))
            (stored,) = await driver.retrieve(StorageDriverRetrieveContext(), [claim])
            return stored
    raise ConfigurationError(
        f"A reference names the storage driver {reference.driver_name[:100]!r}, which this server "
        f"lacks. Add it to {CODEC_SETTING}."
    )


async def _decoded(converter: DataConverter, payload: Payload) -> list[Payload]:
    encoding = payload.metadata.get("encoding", b"")
    if codec := converter.payload_codec:
        try:
            return await codec.decode([payload])
        except Exception as error:
            if encoding in _USUAL_ENCODINGS:  # Headers are plain, and some codecs reject those.
                return [payload]
            raise ConfigurationError(
                f"The codec cannot decode a payload ({first_line(error)[:200]}). "
                f"Check that {CODEC_SETTING} has the key that wrote it."
            ) from error
    own = getattr(converter.payload_converter, "converters", ())
    if encoding and encoding not in _USUAL_ENCODINGS and encoding not in own:
        raise ConfigurationError(
            f"A payload is encoded as {encoding[:100].decode(errors='replace')!r}, and this server "
            f"has no codec. Set {CODEC_SETTING}."
        )
    return [payload]
