"""The values of a loop's channels, as its activities get them and as they change them in place."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from stepstore.checkpoints.records import Version
from stepstore.errors import ConfigurationError
from stepstore.graphs.runner.channels import repeat_reads, value_of, with_value
from stepstore.graphs.values import Values
from stepstore.upstream.channels import is_state
from stepstore.upstream.hosted_loop import HostedLoop
from stepstore.values.plain import Typed


@dataclass(eq=False, slots=True)
class SharedValue:
    name: str
    value: Any
    version: Version | None
    is_in_checkpoint: bool
    """Whether the loop's checkpoint holds the value, if it has this version of the channel."""
    stored: Typed | UUID | None = None
    """Its bytes or, if it is large, its blob."""


class LoopValues:
    def __init__(self, loop: HostedLoop, values: Values) -> None:
        self._loop = loop
        self._values = values
        self._shared: dict[str, SharedValue] = {}
        self._mutated: dict[str, Any] = {}
        """For each channel that was changed in place, its version then."""
        self.mutated_by_nodes: set[str] = set()
        """The channels that a node's own code has changed in this superstep."""

    def start_superstep(self) -> None:
        self.mutated_by_nodes.clear()

    def share(self, reads: list[str] | str) -> list[SharedValue]:
        """The state for an activity whose node `reads` these channels."""
        shared = []
        for name, channel in self._loop.channels.items():
            is_wanted = is_state(name) or name == reads or name in reads
            if not (is_wanted and channel.is_available()):
                continue
            version, old = self.version(name), self._shared.get(name)
            if not old or old.version != version:
                is_stored = self._loop.has_saver and not self.is_mutated(name)
                self._shared[name] = SharedValue(name, value_of(channel), version, is_stored)
            shared.append(self._shared[name])
        return shared

    def mutate(self, name: str, value: Any) -> None:
        if name in self.mutated_by_nodes:
            raise ConfigurationError(
                f"Two nodes of one superstep changed the key {name!r} in place, and each had its "
                "own copy. Return the change as an update, and give the key a reducer."
            )
        self.mutated_by_nodes.add(name)
        self.set(name, value)

    def reduce_in_place(self, name: str, result: Typed, updates: list[Any], times: int) -> None:
        """A reducer changed a value in place, to `result`. Parallel nodes may each have done so."""
        if self.is_mutated(name):
            repeat_reads(self._loop.channels[name], updates, times)
            self._shared.pop(name, None)
        else:
            self.set(name, self._values.load(result))

    def set(self, name: str, value: Any) -> None:
        self._loop.replace_channel(name, with_value(self._loop.channels[name], value))
        self._mutated[name] = self.version(name)
        self._shared.pop(name, None)

    def version(self, name: str) -> Any:
        return self._loop.checkpoint["channel_versions"].get(name)

    def is_mutated(self, name: str) -> bool:
        return name in self._mutated and self._mutated[name] == self.version(name)
