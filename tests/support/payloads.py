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
