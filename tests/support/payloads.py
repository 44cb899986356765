from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
    StorageDriverWorkflowInfo,
)


def text_payload(text):
    return Payload(metadata={"encoding": b"json/plain"}, data=text.encode())


async def put(store, payload, workflow_id="w", namespace="default"):
    target = StorageDriverWorkflowInfo(namespace=namespace, id=workflow_id)
    (claim,) = await store.driver().store(StorageDriverStoreContext(target=target), [payload])
    return claim


async def get(store, claim):
    (payload,) = await store.driver().retrieve(StorageDriverRetrieveContext(), [claim])
    return payload


def payloads_in(message):
    if isinstance(message, Payload):
        yield message
        return
    for _, value in message.ListFields():
        if isinstance(value, Message):
            yield from payloads_in(value)
        elif not isinstance(value, str | bytes | int | float):
            for item in value.values() if hasattr(value, "values") else value:
                if isinstance(item, Message):
                    yield from payloads_in(item)
