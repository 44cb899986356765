"""Digests of all that a store holds, made through names that every release has."""

from tests.released.agents import digest
from tests.support.payloads import payloads_in


def _as_data(value):
    if hasattr(value, "model_dump"):
        return [type(value).__name__, value.model_dump()]
    if isinstance(value, dict):
        return {key: _as_data(item) for key, item in value.items()}
    return [_as_data(item) for item in value] if isinstance(value, list | tuple) else value


async def read_everything(store, client):
    """A digest for each claim, checkpoint and step of the client's namespace."""
    found, name = {}, client.namespace
    async for run in client.list_workflows():
        history = await client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        for event in history.events:
            claims = [payload for payload in payloads_in(event) if payload.external_payloads]
            for number, claim in enumerate(claims):
                (value,) = await client.data_converter.decode([claim])
                found[f"claim {run.id} {event.event_id} {number}"] = digest(value)
    async for saved in store.checkpointer(namespace=name).alist(None):
        address = saved.config["configurable"]
        found[f"checkpoint {address['thread_id']} {address['checkpoint_id']}"] = digest(
            _as_data([saved.checkpoint, saved.metadata, saved.parent_config, saved.pending_writes])
        )
    reads = store.history.input, store.history.delta, store.history.error, store.state_at
    async for step in store.history.stream(namespace=name):
        found[f"step {step.session_id} {step.run_id} {step.activity_id}"] = digest(
            [await read(step) for read in reads]
        )
    return found
