"""One call of a graph, checked and serialized, as the queue takes it and a worker reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from stepstore.errors import ConfigurationError
from stepstore.graph_runs.records import IfBusy, Streamed
from stepstore.graphs.config import config_of_run, config_of_thread, run_name, thread_of
from stepstore.graphs.stream_shape import streamed_for
from stepstore.graphs.values import Values
from stepstore.values.classes import Name
from stepstore.values.plain import pack_value, unpack_value

_LANGGRAPHS = {"debug", "durability", "interrupt_after", "interrupt_before", "output_keys"}
_OPTIONS = {*_LANGGRAPHS, "context", "if_busy", "stream_mode", "subgraphs", "version"}


@dataclass(frozen=True, slots=True)
class PrivatePart:
    """What only the run's row holds, and only until the run ends."""

    config: dict[str, Any]
    context: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    """The other arguments of LangGraph's method."""
    invokes: bool = False
    left_out: list[tuple[Name, str]] = field(default_factory=list)
    """What did not come along. Only a worker knows which classes it may call to make it again."""

    def pack(self, values: Values, what: str) -> bytes:
        return pack_value(values.dump({name: getattr(self, name) for name in self.__slots__}, what))

    @classmethod
    def unpack(cls, values: Values, data: bytes) -> Self:
        return cls(**values.load(unpack_value(data)))


@dataclass(frozen=True, slots=True)
class Call:
    graph: str
    method: Literal["run", "update_state"]
    thread: str | None
    name: str | None
    """The run id that the caller chose."""
    if_busy: IfBusy
    streamed: Streamed
    private: PrivatePart
    input: bytes
    request: bytes
    """`private`, serialized."""


def make_call(
    values: Values, graph: str, method: str, input: Any, config: Any, options: Mapping[str, Any]
) -> Call:
    """`options` are the keyword arguments of `astream` or `aupdate_state`, and `invokes`."""
    given = {key: value for key, value in options.items() if value is not None}
    invokes = bool(given.pop("invokes", False))
    streamed = streamed_for(
        given.pop("stream_mode", None), given.pop("subgraphs", False), given.pop("version", "v1")
    )
    if (if_busy := given.pop("if_busy", "reject")) not in get_args(IfBusy):
        raise ConfigurationError(
            f"if_busy is {if_busy!r}. Use one of {', '.join(get_args(IfBusy))}."
        )
    if method == "run" and (unknown := sorted(given.keys() - _OPTIONS)):
        raise ConfigurationError(
            f"A graph on Temporal does not take {unknown[0]!r}. It takes "
            f"{', '.join(sorted(_OPTIONS))}."
        )
    config = config_of_run(config) if method == "run" else config_of_thread(config)
    context = given.pop("context", None)
    private = PrivatePart(config, context, given, invokes, values.left_out([context, config]))
    what = f"The call of {graph!r}"
    return Call(
        graph,
        "run" if method == "run" else "update_state",
        thread_of(config),
        run_name(config.get("run_id")) if method == "run" else None,
        if_busy,
        streamed,
        private,
        pack_value(values.dump(input, f"The input of {graph!r}")),
        private.pack(values, what),
    )
