"""Makes a failure that Temporal accepts out of whatever a graph's code raises.

A failure that it rejects fails the workflow task instead, which is then tried again for ever.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from temporalio.exceptions import ApplicationError

from stepstore._util.credentials import Credentials
from stepstore.errors import RemoteError
from stepstore.values.classes import name_of

_LONGEST_MESSAGE = 100_000
_LONGEST_CHAIN = 4
_STOPS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


def text_of(error: BaseException) -> str | None:
    with suppress(Exception):
        return str(error)
    return None


def as_message(text: str | None) -> str:
    """Unlike a failure's details, its message is never offloaded, and must be valid UTF-8."""
    return (text or "")[:_LONGEST_MESSAGE].encode(errors="replace").decode()


def as_failure(error: BaseException, depth: int = _LONGEST_CHAIN) -> ApplicationError:
    text = Credentials(error).mask_text(text_of(error) or "")
    failure = ApplicationError(as_message(text), type=type(error).__name__)
    failure.__cause__ = (
        as_failure(error.__cause__, depth - 1) if error.__cause__ and depth else None
    )
    return failure.with_traceback(error.__traceback__)


@contextmanager
def only_exceptions() -> Iterator[None]:
    """Nothing would handle an application's own BaseException, such as that of `pytest.fail`."""
    try:
        yield
    except (Exception, *_STOPS):
        raise
    except BaseException as error:
        module, name = name_of(type(error))
        if module.startswith("temporalio."):  # Such as continue-as-new, or an eviction.
            raise
        stand_in = RemoteError(f"{module}.{name}: {text_of(error)}")
        raise stand_in.with_traceback(error.__traceback__) from None
