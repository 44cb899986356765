"""Passes what is stored through the user's payload codec. stepstore has no cipher of its own."""

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    PayloadCodec,
    WithSerializationContext,
    WorkflowSerializationContext,
)

from stepstore._util.text import first_line
from stepstore.errors import ConfigurationError

CODEC_SETTING = "`data_converter` (STEPSTORE_DATA_CONVERTER=module:object)"
# Deliberately not an encoding that a codec may take as already compressed or not worth hiding.
_METADATA = {"encoding": b"binary/plain"}


class Converters:
    """The data converter of each namespace: its client's, or else the store's own."""

    def __init__(self, default: DataConverter | None) -> None:
        self._default = default or DataConverter.default
        self._clients: dict[str, DataConverter] = {}

    def register(self, namespace: str, converter: DataConverter) -> None:
        # A client without a codec must never take away one that is known.
        if converter.payload_codec or not self.codec(namespace):
            self._clients[namespace] = converter

    def register_default(self, converter: DataConverter) -> None:
        if not self._default.payload_codec:
            self._default = converter

    def needs_context(self, namespace: str) -> bool:
        """Whether its codec picks a key by the workflow or the activity."""
        return isinstance(self.codec(namespace), WithSerializationContext)

    def of(self, namespace: str) -> DataConverter:
        return self._clients.get(namespace, self._default)

    def codec(self, namespace: str) -> PayloadCodec | None:
        return self.of(namespace).payload_codec

    def any_codec(self) -> bool:
        return any(each.payload_codec for each in (self._default, *self._clients.values()))

    async def encode(self, namespace: str, scope_name: str, data: bytes) -> bytes:
        codec = self._in_context(namespace, scope_name)
        (encoded,) = await codec.encode([Payload(metadata=_METADATA, data=data)])
        return encoded.SerializeToString()

    async def decode(self, namespace: str, scope_name: str, encoded: bytes) -> bytes:
        codec = self._in_context(namespace, scope_name)
        try:
            (payload,) = await codec.decode([Payload.FromString(encoded)])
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
