"""Passes what is stored through the user's payload codec. stepstore has no cipher of its own."""

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    PayloadCodec,
    WithSerializationContext,
    WorkflowSerializationContext,
)

from stepstore.errors import ConfigurationError
from stepstore.text import first_line

CODEC_SETTING = "`data_converter` (STEPSTORE_DATA_CONVERTER=module:object)"
# Deliberately not an encoding that a codec may take as already compressed or not worth hiding.
_METADATA = {"encoding": b"binary/plain"}


class Converters:
    """The data converter of each namespace: its client's, or else the store's own."""

    def __init__(self, default: DataConverter | None) -> None:
        self._default = default or DataConverter.default
        self._clients: dict[str, DataConverter] = {}

    def adopt(self, namespace: str, converter: DataConverter) -> None:
        # A client without a codec must never take away one that is known.
        if converter.payload_codec or not self.codec(namespace):
            self._clients[namespace] = converter

    def adopt_as_default(self, converter: DataConverter) -> None:
        if not self._default.payload_codec:
            self._default = converter

    def of(self, namespace: str) -> DataConverter:
        return self._clients.get(namespace, self._default)

    def codec(self, namespace: str) -> PayloadCodec | None:
        return self.of(namespace).payload_codec

    def any_codec(self) -> bool:
        return any(each.payload_codec for each in (self._default, *self._clients.values()))

    async def seal(self, namespace: str, scope_name: str, data: bytes) -> bytes:
        codec = self._in_context(namespace, scope_name)
        (sealed,) = await codec.encode([Payload(metadata=_METADATA, data=data)])
        return sealed.SerializeToString()

    async def unseal(self, namespace: str, scope_name: str, sealed: bytes) -> bytes:
        codec = self._in_context(namespace, scope_name)
        try:
            (payload,) = await codec.decode([Payload.FromString(sealed)])
            if dict(payload.metadata).get("encoding") != _METADATA["encoding"]:
                raise ValueError("it left the payload encoded")
        except Exception as error:
            raise ConfigurationError(
                f"The payload codec cannot decode what namespace {namespace!r} stored "
                f"({first_line(error)}). Check that {CODEC_SETTING} has the key that wrote it."
            ) from error
        return payload.data

    def _in_context(self, namespace: str, scope_name: str) -> PayloadCodec:
        codec = self.codec(namespace)
        if codec is None:
            raise missing_codec(namespace)
        if isinstance(codec, WithSerializationContext) and scope_name:
            return codec.with_context(WorkflowSerializationContext(namespace, scope_name))
        return codec


def missing_codec(namespace: str) -> ConfigurationError:
    return ConfigurationError(
        f"Namespace {namespace!r} is stored through a payload codec, and this process has none. "
        f"Set {CODEC_SETTING}, or give the codec to the Temporal client."
    )
