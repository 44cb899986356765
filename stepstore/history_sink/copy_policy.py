"""Decides what SQL may see of a step, and makes that copy."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

from stepstore._util.concurrency import compute
from stepstore._util.json_text import to_json
from stepstore._util.sql_copy import copy_for_sql
from stepstore._util.text import sql_safe
from stepstore.conversations import copies, words
from stepstore.conversations.approvals import with_edited_calls
from stepstore.conversations.forms import message_lists
from stepstore.conversations.listing import NewMessage, locate, new_messages, rows_of
from stepstore.conversations.node_input import NodeInput, Selection
from stepstore.conversations.redaction import Redacted
from stepstore.errors import StepstoreError
from stepstore.history_sink.rows import AttemptRow
from stepstore.history_sink.update_diff import leave_out
from stepstore.sessions.namespaces import Namespaces
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.records import Scope

logger = logging.getLogger("stepstore")

_LARGEST_REPEATING = 4096
"""The copy of a larger update leaves out what the node's input already held."""


@contextmanager
def contained() -> Iterator[None]:
    """A value that cannot be read as messages must not fail its step or its checkpoint."""
    try:
        yield
    except StepstoreError:
        raise
    except Exception as error:
        # Its message may quote content.
        logger.warning("A step's messages are not listed, because of a %s.", type(error).__name__)


def located(row: AttemptRow, exact: Any) -> list[NewMessage]:
    """A stored row's messages, in its `exact` value. Those that it withdraws come last."""
    return [locate(exact, each.place) for each in row.messages if each.kind != "withdrawn"]


class CopyPolicy:
    """Decides what SQL may see."""

    def __init__(
        self,
        namespaces: Namespaces,
        converters: Converters,
        plain_delta: bool | None,
        redact: Callable[[Any], Any] | None,
    ) -> None:
        self._namespaces = namespaces
        self._converters = converters
        self._plain_delta = plain_delta
        self._redact = redact
        self.keeps_copies = plain_delta is True
        """The user wants copies even beside a codec."""
        self.restricts_copies = redact is not None or plain_delta is False

    async def copy_update(
        self, row: AttemptRow, session: Scope, update: Any, size: int, node_input: NodeInput
    ) -> bool:
        """Set the row's delta and messages, and say whether the delta is the exact value."""
        plain = await self.is_plain(session.namespace)

        def copy() -> bool:
            if update is None:
                return True
            kept, found = update, []
            with contained():
                is_input, edited = row.kind == "input", with_edited_calls(update)
                selection = (
                    node_input.select(edited, is_input=is_input) if row.kind != "resume" else ()
                )
                found = new_messages(selection)
                row.messages = rows_of(row, session, update, found, node_input)
                if size > _LARGEST_REPEATING and plain:
                    kept = leave_out(
                        update, node_input.before, selection, keep_small=bool(self._redact)
                    )
            return self._copy(row, plain, update, kept, found)

        return await compute(size, copy)

    async def copy_state(
        self, row: AttemptRow, session: Scope, state: Any, size: int, selection: Selection
    ) -> None:
        """The same for a whole state, of which only the `selection`'s messages are new."""
        plain = await self.is_plain(session.namespace)

        def copy() -> None:
            found = new_messages(selection)
            row.messages = rows_of(row, session, state, found, NodeInput())
            self._copy(row, plain, state, leave_out(state, None, selection), found)

        await compute(size, copy)

    def copy_again(self, row: AttemptRow, exact: Any, *, was_complete: bool) -> None:
        """Make a new plain copy of a stored value, and of the row's `messages` in it."""
        listed = located(row, exact)
        copies.clear(row.messages)
        kept, found = exact, listed
        if listed and not was_complete and len(to_json(exact)) > _LARGEST_REPEATING:
            paths = {each.path for each in listed}
            selection = [
                (each, [index for index in range(len(each.items)) if each.path_of(index) in paths])
                for each in message_lists(with_edited_calls(exact))
            ]
            reduced = {(each.path, each.part): each for each in new_messages(selection)}
            found = [reduced[each.path, each.part] for each in listed]
            kept = leave_out(exact, None, selection)
        self._copy(row, True, exact, kept, found)

    async def copy_messages(
        self, row: AttemptRow, session: Scope, update: Any, node_input: NodeInput
    ) -> None:
        """List the messages of a stored step, whose delta stays as it is."""
        found = new_messages(node_input.select(with_edited_calls(update)))
        row.messages = rows_of(row, session, update, found, node_input)
        if not found or row.delta is None:
            return
        if await self.is_plain(session.namespace):
            redacted = self._redacted(update, self._shown(update))
        else:
            # The delta was redacted by a function that this process lacks, and shows all it may.
            redacted = Redacted(lambda _: None, update, row.delta)
        _copy_messages(row, found, redacted)

    def _copy(
        self, row: AttemptRow, plain: bool, value: Any, kept: Any, found: Sequence[NewMessage]
    ) -> bool:
        row.delta, row.delta_complete = None, False
        if not plain:
            return False
        if kept is not value and kept == value:
            kept = value
        elif kept is not value:
            found = [replace(new, path=new.reduced_path) for new in found]
        try:
            shown = self._shown(kept)
        except Exception as error:
            # Its message may quote what it was meant to hide.
            logger.warning("`redact` raised %s; that delta is left out.", type(error).__name__)
            return False
        exact = False
        if row.kind != "carried":
            made = copy_for_sql(shown)
            unedited = shown is value or shown == value
            row.delta, row.delta_complete = made.value, made.complete and unedited
            exact = made.exact and shown is value
        with contained():
            if row.kind == "resume":
                row.words = words.digests([shown])
            elif found:
                _copy_messages(row, found, self._redacted(kept, shown))
        return exact and row.delta is not None

    def _shown(self, value: Any) -> Any:
        return self._redact(deepcopy(value)) if self._redact else value

    def _redacted(self, value: Any, shown: Any) -> Redacted | None:
        return Redacted(self._shown, value, shown) if self._redact else None

    async def copy_error(self, row: AttemptRow, namespace: str, kind: str, message: str) -> bool:
        """Set the row's error, and say whether that is the exact text."""
        text = f"{kind}: {message}"
        row.error = await self.error_text(namespace, kind, message)
        if row.error != sql_safe(kind[:200]):
            row.words = await compute(len(text), words.digests, [text])
        return row.error == text

    async def error_text(self, namespace: str, kind: str, message: str) -> str:
        if self._redact or not await self.is_plain(namespace):
            return sql_safe(kind[:200])
        return str(copy_for_sql(f"{kind}: {message}").value)

    async def is_plain(self, namespace: str) -> bool:
        if self._plain_delta is not None:
            return self._plain_delta
        known = await self._namespaces.rules_for_writing(namespace, in_temporal=False)
        if self._converters.codec(namespace):
            return False
        # A process without the workers' `redact`, such as a cron job, must not undo it.
        return self._redact is not None or not known.restricts_copy

    async def hides_content(self, namespace: str) -> bool:
        known = await self._namespaces.rules_for_writing(namespace, in_temporal=False)
        return (
            self.restricts_copies or known.restricts_copy or bool(self._converters.codec(namespace))
        )


def _copy_messages(row: AttemptRow, found: Sequence[NewMessage], redacted: Redacted | None) -> None:
    shown = [redacted.item(new.item, new.path) if redacted else new.item for new in found]
    paths = [new.path for new in found]
    if row.kind == "carried":
        # The rest of such a row's value is a state, of which nothing is new.
        row.delta, paths = copy_for_sql(shown).value, [(index,) for index in range(len(found))]
    row.words = words.digests(copies.fill(row.messages, found, shown))
    copies.point_at(row.messages, found, paths, row.delta)
