import hashlib
import os

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec, WithSerializationContext


class AesCodec(PayloadCodec):
    """Encrypts with the first key, and decrypts with any."""

    def __init__(self, *keys):
        self.keys = keys or ("first",)

    def cipher(self, key):
        return AESGCM(hashlib.sha256(key.encode()).digest())

    async def encode(self, payloads):
        encoded = []
        for payload in payloads:
            nonce = os.urandom(12)
            data = self.cipher(self.keys[0]).encrypt(nonce, payload.SerializeToString(), None)
            metadata = {"encoding": b"binary/encrypted", "key": self.keys[0].encode()}
            encoded.append(Payload(metadata=metadata, data=nonce + data))
        return encoded

    async def decode(self, payloads):
        return [self._decode(payload) for payload in payloads]

    def _decode(self, payload):
        if payload.metadata.get("encoding") != b"binary/encrypted":
            return payload
        key = payload.metadata["key"].decode()
        if key not in self.keys:
            raise ValueError(f"unknown key {key}")
        return Payload.FromString(
            self.cipher(key).decrypt(payload.data[:12], payload.data[12:], None)
        )


class ContextCodec(AesCodec, WithSerializationContext):
    """Has a key for each workflow, and another for each of its activity types."""

    def with_context(self, context):
        return ContextCodec(f"{context.workflow_id}/{getattr(context, 'activity_type', '')}")


ENCRYPTING = DataConverter(payload_codec=AesCodec())
