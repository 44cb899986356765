"""Turns the values that another saver's serializer wrote into formats that stepstore reads."""

import copy
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from stepstore.errors import RefusedError
from stepstore.values.plain import Typed
from stepstore.values.serializer import FORMATS, StrictSerializer

SERDE_SETTING = "`serde` (--serde module:object)"


class UnreadableError(RefusedError):
    """The given serializer failed on a value, as it does with the wrong key."""


class SourceValues:
    """Converts values without LangGraph's own `loads`, which imports any module that a value names."""

    def __init__(self, serde: SerializerProtocol | None) -> None:
        self._serde = serde
        self.decrypts = isinstance(serde, EncryptedSerializer)
        self.is_custom = not (self.decrypts or _is_langgraphs(serde))

    def convert(self, value: Typed) -> Typed:
        try:
            return _Converter(self._serde).loads_typed(value)
        except RefusedError:
            raise
        except Exception as error:
            # The error's own text may quote the value.
            raise UnreadableError(
                f"A value stored as {value[0]!r} cannot be read ({type(error).__name__}). Check "
                f"that {SERDE_SETTING} is the source's serializer, with the key that wrote it."
            ) from error


class _Converter:
    """A serializer whose `loads_typed` returns bytes in one of our formats, and builds no object."""

    def __init__(self, serde: SerializerProtocol | None) -> None:
        self._serde = serde

    def loads_typed(self, value: Typed) -> Typed:
        serde, kind = self._serde, value[0]
        if isinstance(serde, EncryptedSerializer):
            decrypting: Any = copy.copy(serde)
            decrypting.serde = _Converter(serde.serde)
            kind, data = decrypting.loads_typed(value)
            return kind, data
        if serde and not _is_langgraphs(serde) and "pickle" not in kind:
            return StrictSerializer(()).dumps_typed(serde.loads_typed(value))
        require_format(kind)
        return value


def is_encrypted(kind: str) -> bool:
    """An EncryptedSerializer adds the name of its cipher, as in "msgpack+aes"."""
    return "+" in kind


def require_format(kind: str) -> None:
    if "pickle" in kind:
        raise RefusedError(f"It has a value stored as {kind!r}, which stepstore never reads.")
    if kind not in FORMATS:
        raise RefusedError(
            f"It has a value stored as {kind!r}. Give the serializer that wrote it as "
            f"{SERDE_SETTING}."
        )


def _is_langgraphs(serde: SerializerProtocol | None) -> bool:
    loads = getattr(type(serde), "loads_typed", None)
    return serde is None or loads is JsonPlusSerializer.loads_typed
