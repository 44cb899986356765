"""A Temporal client for each contender. Each imports only its own, for a fair peak memory."""

import os
from contextlib import AsyncExitStack
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, ExternalStorage, StorageDriver, StorageDriverClaim

THRESHOLD = 4096


class ListDriver(StorageDriver):
    """The cheapest driver there can be: the yardstick for time."""

    def __init__(self) -> None:
        self._payloads: list[bytes] = []

    def name(self) -> str:
        return "list"

    async def store(self, context: Any, payloads: Any) -> list[StorageDriverClaim]:
        first = len(self._payloads)
        self._payloads += [payload.SerializeToString() for payload in payloads]
        return [StorageDriverClaim({"at": str(at)}) for at in range(first, len(self._payloads))]

    async def retrieve(self, context: Any, claims: Any) -> list[Payload]:
        return [Payload.FromString(self._payloads[int(c.claim_data["at"])]) for c in claims]


def open_store(contender: str, url: str, bucket: str, **options: Any) -> Any:
    from stepstore import Stepstore

    if contender == "stepstore-aes":
        from tests.support.codecs import ENCRYPTING

        options["data_converter"] = ENCRYPTING
    s3_url = f"s3://{bucket}/blobs" if contender == "stepstore-s3" else None
    return Stepstore(url, s3_url=s3_url, threshold=THRESHOLD, **options)


async def connect(
    cleanup: AsyncExitStack,
    contender: str,
    url: str,
    bucket: str,
    langgraph: Any,
    store_options: dict,
    **options: Any,
) -> tuple[Client, Any]:
    """The client, and its Stepstore if it has one."""
    store = None
    if contender in ("inline", "floor"):
        pass
    elif contender == "list":
        options["data_converter"] = _offloading_to(ListDriver())
    elif contender == "s3-driver":
        import aioboto3
        from temporalio.contrib.aws.s3driver import S3StorageDriver
        from temporalio.contrib.aws.s3driver.aioboto3 import new_aioboto3_client

        session = aioboto3.Session().client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL_S3"])
        s3 = new_aioboto3_client(await cleanup.enter_async_context(session))
        options["data_converter"] = _offloading_to(S3StorageDriver(s3, bucket))
    elif contender == "stepledger":
        from stepledger import StepledgerPlugin

        plugin = StepledgerPlugin(url, langgraph=langgraph, payload_size_threshold=THRESHOLD)
        options["plugins"] = [plugin]
    else:
        store = open_store(contender, url, bucket, **store_options)
        options["plugins"] = [(await cleanup.enter_async_context(store)).plugin()]
    return await Client.connect(os.environ["TEMPORAL_ADDRESS"], **options), store


def _offloading_to(driver: StorageDriver) -> DataConverter:
    storage = ExternalStorage(drivers=[driver], payload_size_threshold=THRESHOLD)
    return DataConverter(external_storage=storage)
