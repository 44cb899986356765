"""Which of a run's chunks a reader gets, and in which of LangGraph's forms."""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from stepstore.errors import ChunksExpiredError, ConfigurationError
from stepstore.graph_runs.records import Streamed
from stepstore.values.plain import Typed

if TYPE_CHECKING:
    from stepstore.graphs.values import Values

logger = logging.getLogger("stepstore")

MODES = (
    *("values", "updates", "checkpoints", "tasks", "debug", "messages", "custom", "tools"),
    "retries",
)
"""LangGraph's, and one of ours."""
WITH_ERRORS = ("tasks", "debug")


def modes_of(stream_mode: Any) -> list[str]:
    modes = [stream_mode] if isinstance(stream_mode, str) else list(stream_mode)
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise ConfigurationError(
            f"There is no stream mode {unknown[0]!r}. Use any of {', '.join(MODES)}."
        )
    return modes


def streamed_for(stream_mode: Any, subgraphs: object, version: str) -> Streamed:
    if version not in ("v1", "v2"):
        raise ConfigurationError(f"There is no stream version {version!r}. Use v1 or v2.")
    modes = None if stream_mode is None else modes_of(stream_mode)
    return Streamed(modes, isinstance(stream_mode, list), bool(subgraphs), version)


def load_chunk(values: "Values", mode: str, typed: Typed) -> Any:
    data = values.load(typed)
    return with_error(data, tuple, values.load_error) if mode in WITH_ERRORS else data


def with_error(data: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """A task's result holds its exception, which as a mere value would become its `repr`."""
    for envelope in ("data", "payload"):
        if envelope in data:
            return data | {envelope: with_error(data[envelope], kind, convert)}
    return data | {"error": convert(data["error"])} if isinstance(data.get("error"), kind) else data


class Shape:
    """A reader may choose among the modes that the run's own caller asked for."""

    def __init__(
        self, streamed: Streamed, stream_mode: Any = None, subgraphs: bool | None = None
    ) -> None:
        self._streamed = streamed
        self._is_tagged = streamed.tagged if stream_mode is None else isinstance(stream_mode, list)
        self._subgraphs = streamed.subgraphs if subgraphs is None else subgraphs
        self._modes = streamed.modes if stream_mode is None else modes_of(stream_mode)

    def check_recorded(self) -> None:
        recorded, has_subgraphs = self._streamed.modes or ["updates"], self._streamed.subgraphs
        missing = [mode for mode in self._modes or () if mode not in (*recorded, "retries")]
        if missing or self._subgraphs > has_subgraphs:
            raise ConfigurationError(
                f"This run does not stream {missing[0] if missing else 'its subgraphs'}. Its "
                f"caller chose stream_mode={recorded}, subgraphs={has_subgraphs}."
            )

    def wants(self, ns: Sequence[str], mode: str) -> bool:
        # The tasks that a node calls write under its namespace, and reach every reader.
        is_heard = self._subgraphs or not ns or not self._streamed.subgraphs
        return is_heard and (mode != "retries" if self._modes is None else mode in self._modes)

    def of(self, ns: tuple[str, ...], mode: str, data: Any) -> Any:
        if self._streamed.version == "v2":
            return data
        parts = [*([ns] if self._subgraphs else []), *([mode] if self._is_tagged else []), data]
        return tuple(parts) if parts[1:] else data

    def of_output(self, output: Any, has_expired: bool) -> Any:
        """The one chunk of a run that has no others: its output, as the last of its values."""
        if self._streamed.version == "v2":
            return {
                "type": "values",
                "ns": (),
                "data": output.value,
                "interrupts": output.interrupts,
            }
        if self._is_tagged or self._modes in ([], ["values"]):
            if has_expired:
                logger.warning("The chunks of a run have expired. Its reader gets the final state.")
            return self.of((), "values", output)
        if has_expired:
            raise ChunksExpiredError(output)
        raise ConfigurationError(
            "This run was started by ainvoke, so it streams nothing. Use `await join(config)`."
        )
