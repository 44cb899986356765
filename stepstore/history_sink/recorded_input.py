"""What an activity was given: its state, its labels and any answer to an interrupt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from temporalio.converter import PayloadConverter

from stepstore.conversations.forms import message_lists
from stepstore.conversations.node_input import NodeInput
from stepstore.graph_runs.payloads import TaskInput
from stepstore.history_sink.agent_plugins import NOTE, with_whole_prompt
from stepstore.history_sink.nodes import Node, is_graph_node, member, received_by
from stepstore.sessions.labels import LabelKeys, Labels, as_label
from stepstore.storage_driver.reader import BlobReader
from stepstore.upstream import langgraph as upstream
from stepstore.upstream.keys import LOADED_AT
from stepstore.values.plain import join_arguments, payload_value


@dataclass(slots=True)
class RecordedInput:
    node_input: NodeInput = field(default_factory=NodeInput)
    labels: Labels = field(default_factory=dict)
    has_saver: bool = False
    """A saver or a model's step records the graph's input, so this activity need not."""
    opens: bool = False
    """It is the first step of a graph's run, so its state stands for the graph's input."""
    resumes: Sequence[Any] = ()
    loaded_at: datetime | None = None
    """When its graph loaded the thread. If that has been deleted since, no content is kept."""


def add_note(argument: Any, keys: LabelKeys) -> None:
    """In the workflow. Temporal's plugin drops custom `configurable` keys from a node's input."""
    config, task = member(argument, "langgraph_config"), upstream.running_task()
    if task and isinstance(config, dict):
        labels = keys.of_config(task.config)
        config[NOTE] = {"labels": labels, "appended": task.appended, "saver": task.has_saver}
        if loaded_at := task.config.get("configurable", {}).get(LOADED_AT):
            config[NOTE]["loaded_at"] = loaded_at.isoformat()


def add_deep_agents_note(activity_type: str, arguments: Sequence[Any], keys: LabelKeys) -> None:
    """The same for deepagents' plugin, which passes on nothing of the graph's config."""
    if activity_type.startswith("deepagents.") and arguments:
        config, task = member(arguments[0], "config"), upstream.running_task()
        if task and isinstance(config, dict):
            thread_id = member(task.config.get("configurable"), "thread_id")
            config[NOTE] = {
                "labels": keys.of_config(task.config),
                "saver": task.has_saver,
                "thread_id": None if thread_id is None else str(thread_id),
            }


def recorded_input_of(
    node: Node | None,
    arguments: Sequence[Any],
    keys: LabelKeys,
    converter: PayloadConverter | None = None,
) -> RecordedInput:
    """Call it before the activity can change its arguments. Stored ones need no `converter`."""
    if is_graph_node(node) and isinstance(arguments[0], bytes):
        return RecordedInput(has_saver=True)  # Under `store.graphs`, the state is yet to be read.
    config = member(arguments[0], "langgraph_config") if node and arguments else None
    own = config or (member(arguments[0], "config") if node and arguments else None)
    note = member(own, NOTE)
    noted = member(note, "labels")
    labels = keys.of_config(config) if config else {}
    if isinstance(noted, Mapping):
        labels |= {key: text for key, value in noted.items() if (text := as_label(value))}
    if node and node.role == "tool":
        return RecordedInput(
            NodeInput(_only(arguments), lists_messages=False), labels, has_saver=True
        )
    if node is None or config is None:
        state = _only(arguments)
        if converter and message_lists(state):
            # These may be objects, and a message is found again by its place in the payload.
            state = payload_value(join_arguments(converter.to_payloads(arguments)), converter)
        node_input = NodeInput.copy_of(with_whole_prompt(state))
        return RecordedInput(node_input, labels, has_saver=bool(member(note, "saver")))
    return RecordedInput(
        NodeInput.copy_of(received_by(arguments[0]), member(note, "appended")),
        labels,
        has_saver=bool(member(note, "saver")),
        opens=node.step == 1 and not node.checkpoint_ns,
        resumes=upstream.resumes_in(config),
        loaded_at=datetime.fromisoformat(at) if (at := member(note, "loaded_at")) else None,
    )


async def stored_input(
    node: Node | None, argument: Any, keys: LabelKeys, reader: BlobReader
) -> RecordedInput:
    """The same from an activity's stored argument, whose state may be in blobs of its own."""
    given = recorded_input_of(node, [argument], keys)
    if task := TaskInput.read(argument):
        given.node_input = NodeInput(await task.received(reader.contents))
    return given


def _only(arguments: Sequence[Any]) -> Any:
    return arguments[0] if len(arguments) == 1 else list(arguments)
