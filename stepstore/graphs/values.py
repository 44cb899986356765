"""Turns values and exceptions into bytes, and back, where they cross between processes."""

import inspect
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

import pydantic_core
from langgraph.types import Command, Send
from pydantic import BaseModel, ValidationError

from stepstore._util.credentials import Credentials
from stepstore._util.text import first_line
from stepstore.errors import RemoteError, StepstoreError, UnlistedTypeError, UnsendableError
from stepstore.graph_runs.payloads import Answer
from stepstore.graphs.failures import text_of
from stepstore.graphs.http_copies import with_copies, with_originals
from stepstore.values.classes import Name, find_class, name_of
from stepstore.values.plain import Typed
from stepstore.values.serializer import StrictSerializer

_LONGEST_CHAIN = 8
_LONGEST_TRACEBACK = 8000
_DESCRIPTION = "_stepstore_description"


class RemoteTraceback(Exception):
    """Shows, above a revived exception, where it was first raised."""


class Values:
    def __init__(self, serde: StrictSerializer) -> None:
        self.serde = serde
        self.load = serde.loads_typed

    def dump(self, value: Any, what: str) -> Typed:
        """`what` names the value in the error, if it cannot be serialized."""
        try:
            return self.serde.dumps_typed(value)
        except Exception as error:
            raise self.refusal(value, what, error) from error

    def refusal(self, value: Any, what: str, error: Exception) -> UnsendableError:
        keys: list[str] = []
        while len(keys) < _LONGEST_CHAIN and (
            found := next((pair for pair in _parts(value) if not self.can_dump(pair[1])), None)
        ):
            keys.append(f"[{found[0]!r}]")
            value = found[1]
        where = f" at {''.join(keys)}" if keys else ""
        return UnsendableError(
            f"{what} cannot pass between Temporal's workflow and its activities. It holds a "
            f"{type(value).__name__}{where} ({first_line(error)}). Use plain data, models or "
            "dataclasses, and keep clients and connections in the worker's own code."
        )

    def can_dump(self, value: Any) -> bool:
        with suppress(Exception):
            return bool(self.serde.dumps_typed(value))
        return False

    def left_out(self, value: Any) -> list[tuple[Name, str]]:
        """What would not come along. If nothing can, `dump` says so."""
        with suppress(Exception):
            return self.serde.left_out(value)
        return []

    def check_whole(self, left_out: Iterable[tuple[Name, str]]) -> None:
        """Only a listed class is called when it is revived, and so makes its client again."""
        for name, attribute in left_out:
            if not self.serde.is_listed(name):
                raise UnsendableError(
                    f"The call's context or config holds a {name[1]}, whose {attribute!r} cannot "
                    "pass to Temporal's activities. Keep clients in the worker's own code, or bind "
                    "them with with_config. If its constructor makes that attribute, you can list "
                    "the class in the allowed_types of store.graphs."
                )

    def value_of(self, answer: Answer) -> Any:
        if answer.error:
            raise self.load_error(answer.error)
        return answer.value and self.load(answer.value)

    def dump_error(self, error: BaseException) -> Typed:
        """The credentials of the HTTP requests that it holds are left out, or masked."""
        return self.serde.dumps_typed(self._describe(error, Credentials(error), _LONGEST_CHAIN))

    def load_error(self, typed: Typed) -> Exception:
        """The exception, as its own class if that is imported. None of that class's code runs."""
        return self._revive(self.load(typed))

    def _describe(self, error: BaseException, secrets: Credentials, depth: int) -> dict[str, Any]:
        if described := vars(error).get(_DESCRIPTION):
            return dict(described)
        module, name = name_of(type(error))
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        cause = error.__cause__ if depth and not _is_traceback(error.__cause__) else None
        remote = next(filter(_is_traceback, (error.__cause__, error.__context__)), "")
        frames = str(remote) + "".join(traceback.format_tb(error.__traceback__))
        attributes = {
            key: self._dump_part(item, secrets) for key, item in _attributes_of(error).items()
        }
        message = text_of(error)
        return {
            "module": module,
            "name": name,
            "message": message and secrets.mask_text(message),
            "arguments": self._dump_part(_arguments_of(error), secrets),
            "attributes": {key: item for key, item in attributes.items() if item},
            "members": [self._describe(each, secrets, depth - 1) for each in members],
            "cause": cause and self._describe(cause, secrets, depth - 1),
            "traceback": secrets.mask_text(frames)[-_LONGEST_TRACEBACK:],
        }

    def _dump_part(self, value: Any, secrets: Credentials) -> Typed | None:
        with suppress(Exception):
            kind, data = self.serde.dumps_typed(
                value if self.can_dump(value) else with_copies(value)
            )
            return kind, secrets.mask(data)
        return None

    def _load_parts(self, parts: dict[str, Typed]) -> dict[str, Any]:
        loaded = {}
        for key, part in parts.items():
            with suppress(StepstoreError):
                loaded[key] = with_originals(self.load(part))
        return loaded

    def _revive(self, described: dict[str, Any]) -> Exception:
        try:
            error = self._rebuild(described)
        except (UnlistedTypeError, TypeError, ValueError):
            error = RemoteError(
                f"{described['module']}.{described['name']}: {described['message']}"
            )
            vars(error).update(self._load_parts(described["attributes"]))
            # A process that has the class can still revive it.
            vars(error)[_DESCRIPTION] = described
        error.__context__ = RemoteTraceback(f"\n{described['traceback']}")
        if described["cause"]:
            error.__cause__ = self._revive(described["cause"])
        return error

    def _rebuild(self, described: dict[str, Any]) -> Exception:
        cls, message = find_class(described["module"], described["name"]), described["message"]
        if not issubclass(cls, Exception) or inspect.getattr_static(cls, "__del__", None):
            raise TypeError("It cannot be raised safely.")
        arguments = [message]
        if described["arguments"]:
            with suppress(StepstoreError):
                arguments = with_originals(self.load(described["arguments"]))
        if described["members"]:
            arguments = [arguments[0], [self._revive(each) for each in described["members"]]]
        attributes = self._load_parts(described["attributes"])
        error = _with_attributes(_new_error(cls, arguments), attributes)
        if text_of(error) != message and cls is not ValidationError:
            # Its text is made from something that could not come along.
            members = {"__str__": lambda _: message, "__module__": cls.__module__}
            alike = _new_error(type(cls.__name__, (cls,), members), arguments)
            return _with_attributes(alike, attributes | {_DESCRIPTION: described})
        return error


def _new_error(cls: type[Exception], arguments: list[Any]) -> Exception:
    if cls is ValidationError:
        title, details = arguments
        return ValidationError.from_exception_data(title, list(map(_validation_line, details)))
    base: Any = _builtin_base(cls)
    error: Exception = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    return error


def _slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """Of a built-in exception's, only those that its arguments do not set."""
    return {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
        and (base.__module__ != "builtins" or name in ("name", "path"))
    }


def _attributes_of(error: BaseException) -> dict[str, Any]:
    attributes = dict(vars(error))
    for name, slot in _slots_of(type(error)).items():
        with suppress(AttributeError):  # It was never set.
            attributes[name] = slot.__get__(error)
    return attributes


def _with_attributes(error: Exception, attributes: dict[str, Any]) -> Exception:
    slots = _slots_of(type(error))
    for name, value in attributes.items():
        if name in slots:
            with suppress(AttributeError):  # An extension's slot may be read-only.
                slots[name].__set__(error, value)
        else:
            vars(error)[name] = value
    return error


def _validation_line(detail: dict[str, Any]) -> Any:
    kind, line = detail["type"], {key: detail.get(key) for key in ("loc", "input")}
    with suppress(KeyError, TypeError):
        if pydantic_core.PydanticKnownError(kind, detail.get("ctx")).message() == detail["msg"]:
            return {**line, "type": kind, "ctx": detail.get("ctx", {})}
    return {**line, "type": pydantic_core.PydanticCustomError(kind, detail["msg"])}


def _builtin_base(cls: type) -> Any:
    return next(each for each in cls.__mro__ if each.__module__ == "builtins")


def _arguments_of(error: BaseException) -> list[Any]:
    if type(error) is ValidationError:
        return [error.title, error.errors(include_url=False)]
    if isinstance(error, BaseExceptionGroup):
        return [error.message]
    # Unlike `args`, this has an OSError's file name.
    return list(_builtin_base(type(error)).__reduce__(error)[1])


def _is_traceback(error: BaseException | None) -> bool:
    return isinstance(error, RemoteTraceback)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Send):
        yield value.node, value.arg
    elif isinstance(value, BaseModel):
        yield from value
    elif isinstance(value, Command) or hasattr(type(value), "__dataclass_fields__"):
        yield from ((name, getattr(value, name, None)) for name in value.__dataclass_fields__)
