"""Bodies in S3. An object is named by its whole `s3://bucket/key` URL."""

import asyncio
import base64
import hashlib
import io
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from stepstore._util.concurrency import chunks, compute
from stepstore._util.text import first_line
from stepstore.database.event_loop import LoopOwner
from stepstore.errors import ConfigurationError, NotFoundError, StepstoreError, UnavailableError

_CONCURRENCY = 32
_MOST_DELETES = 1000
_MISSING = {"NoSuchKey", "404", "NotFound"}
_DENIED = {"AccessDenied", "403"}
# Another try can succeed after these, even where their status is 4xx.
_TRANSIENT = {
    "BadDigest",
    "ExpiredToken",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
}


def in_s3(url: str) -> bool:
    return url.startswith("s3://")


def _split(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _code(error: BaseException | None) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))


def _is_harmful(rule: dict[str, Any], prefix: str) -> bool:
    chosen = rule.get("Filter", rule)
    chosen = chosen.get("And", chosen)
    has_tags = chosen.get("Tag") or chosen.get("Tags")  # Our objects have none.
    if rule["Status"] != "Enabled" or has_tags or not prefix.startswith(chosen.get("Prefix", "")):
        return False
    classes = {transition.get("StorageClass") for transition in rule.get("Transitions", [])}
    return bool(
        rule.get("Expiration", {}).keys() & {"Days", "Date"}
        or classes & {"GLACIER", "DEEP_ARCHIVE"}
    )


class S3Bodies:
    def __init__(self, s3_url: str | None) -> None:
        self.root = None
        if s3_url is not None:
            match = re.fullmatch(r"s3://([\w.-]+)(/.*)?", s3_url.strip(), re.IGNORECASE)
            if not match:
                raise ConfigurationError(
                    "The S3 URL must look like s3://bucket/prefix. "
                    "An endpoint and credentials go in the AWS_* variables."
                )
            self.root = f"s3://{match[1]}{(match[2] or '').rstrip('/')}/"
        self._reset()

    def _reset(self) -> None:
        """Let any event loop open the next client."""
        self._owner = LoopOwner()
        self._client: Any = None
        self._opening = asyncio.Lock()
        self._slots = asyncio.Semaphore(_CONCURRENCY)
        self._resources = AsyncExitStack()

    async def close(self) -> None:
        if self._owner.is_gone:
            self._reset()
            return
        self._owner.claim()
        resources = self._resources
        self._reset()
        await resources.aclose()

    def new_url(self, store_id: str) -> str:
        return f"{self.root}{store_id}/{secrets.token_hex(16)}"

    async def check_bucket(self) -> None:
        # Reading a key that is absent needs no right to list, and unlike HEAD it says why it fails.
        try:
            await self.get(self.new_url("probe"))
        except NotFoundError:
            return

    async def harmful_rules(self) -> list[str]:
        """The lifecycle rules that would delete or archive bodies, if this role may read them."""
        place = _split(self.root or "")
        try:
            async with self._calling(self.root or "") as s3:
                found = await s3.get_bucket_lifecycle_configuration(Bucket=place["Bucket"])
        except StepstoreError:
            return []  # S3 also answers with an error when there are no rules.
        rules = found.get("Rules", [])
        return [rule.get("ID", "") for rule in rules if _is_harmful(rule, place["Key"])]

    async def put(self, url: str, body: bytes) -> None:
        # S3 refuses a body that was damaged on its way. Object Lock also demands this header.
        md5 = await compute(len(body), hashlib.md5, body, usedforsecurity=False)
        digest = base64.b64encode(md5.digest()).decode()
        async with self._calling(url, len(body)) as s3:
            await s3.put_object(**_split(url), Body=io.BytesIO(body), ContentMD5=digest)

    async def get(self, url: str, size: int = 0) -> bytes:
        async with self._calling(url, size, reading=True) as s3:
            response = await s3.get_object(**_split(url))
            async with response["Body"]:
                pieces = [piece async for piece in response["Body"].iter_chunks(1024 * 1024)]
        return await compute(sum(map(len, pieces)), b"".join, pieces)

    async def check_exists(self, url: str) -> None:
        async with self._calling(url, reading=True) as s3:
            await s3.head_object(**_split(url))

    async def delete(self, urls: Sequence[str]) -> dict[str, str]:
        """Delete objects with all their versions. Returns those that remain, each with why."""
        root = self.root
        ours = [url for url in urls if root and url.startswith(root)]
        failed = dict.fromkeys(
            set(urls).difference(ours), "it is not under `s3_url` (STEPSTORE_S3_URL)"
        )

        async def finish(url: str, marker: bool | None) -> None:
            try:
                if marker is None:
                    async with self._calling(url) as s3:
                        marker = (await s3.delete_object(**_split(url))).get("DeleteMarker")
                if marker:
                    await self._delete_versions(url)
            except StepstoreError as error:
                if _code(error.__cause__) not in _MISSING:
                    failed[url] = first_line(error)

        for batch in chunks(ours, _MOST_DELETES):
            markers = await self._delete_batch(batch)
            await asyncio.gather(*(finish(url, markers.get(_split(url)["Key"])) for url in batch))
        return failed

    async def _delete_batch(self, urls: Sequence[str]) -> dict[str, bool]:
        """The deleted keys, each with whether a versioned bucket only added a delete marker."""
        keys = [{"Key": _split(url)["Key"]} for url in urls]
        try:
            async with self._calling(urls[0]) as s3:
                bucket = _split(urls[0])["Bucket"]
                response = await s3.delete_objects(Bucket=bucket, Delete={"Objects": keys})
        except StepstoreError as error:
            if not _code(error.__cause__):
                raise
            return {}  # Some stores have no batch delete, or reject its checksum.
        return {item["Key"]: bool(item.get("DeleteMarker")) for item in response.get("Deleted", [])}

    async def _delete_versions(self, url: str) -> None:
        place = _split(url)
        async with self._calling(f"the versions of {url}") as s3:
            pages = s3.get_paginator("list_object_versions")
            async for page in pages.paginate(Bucket=place["Bucket"], Prefix=place["Key"]):
                for version in page.get("Versions", []) + page.get("DeleteMarkers", []):
                    if version["Key"] == place["Key"]:
                        await s3.delete_object(**place, VersionId=version["VersionId"])

    @asynccontextmanager
    async def _calling(self, what: str, size: int = 0, reading: bool = False) -> AsyncIterator[Any]:
        import aiohttp
        from botocore import exceptions

        self._owner.claim()
        try:
            s3 = self._client or await self._open()
            async with self._slots, asyncio.timeout(30 + size / 1e6):
                yield s3
        except exceptions.ClientError as error:
            code, status = _code(error), error.response["ResponseMetadata"]["HTTPStatusCode"]
            if reading and code in _MISSING:
                raise NotFoundError(f"{what} does not exist") from error
            if reading and code in _DENIED:
                raise NotFoundError(
                    f"{what} is missing, or this role may not read it: without s3:ListBucket, "
                    "S3 answers 403 to both"
                ) from error
            if code == "InvalidObjectState":
                raise ConfigurationError(
                    f"{what} is in an archive storage class, such as Glacier. Restore it, and "
                    "remove the bucket's rule that moved it there."
                ) from error
            if code == "NoSuchBucket":
                raise ConfigurationError(
                    f"The S3 bucket {_split(what)['Bucket']!r} does not exist. "
                    "Create it, or correct `s3_url` (STEPSTORE_S3_URL)."
                ) from error
            if status >= 500 or status in (408, 429) or code in _TRANSIENT:
                raise UnavailableError(f"S3 failed on {what}: {first_line(error)}.") from error
            raise ConfigurationError(
                f"S3 refused {what}: {first_line(error)}. Check the AWS_* credentials and policy."
            ) from error
        except (
            exceptions.NoCredentialsError,
            exceptions.PartialCredentialsError,
            exceptions.ProfileNotFound,
            exceptions.ParamValidationError,
        ) as error:
            raise ConfigurationError(
                f"Cannot use S3: {first_line(error)}. Check the AWS_* variables."
            ) from error
        except (exceptions.BotoCoreError, aiohttp.ClientError, OSError) as error:
            raise UnavailableError(
                f"Cannot reach S3: {first_line(error)}. Check AWS_ENDPOINT_URL and the network."
            ) from error

    async def _open(self) -> Any:
        import aioboto3
        from aiobotocore.config import AioConfig

        async with self._opening:
            if self._client is None:
                config = AioConfig(
                    # Many compatible stores reject the newer checksums, and we check our own.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                    # Signing a body hashes it on the event loop. Its MD5 is signed instead.
                    s3={"payload_signing_enabled": False},
                    retries={"mode": "standard", "total_max_attempts": 2},
                    connect_timeout=5,
                    read_timeout=20,
                    max_pool_connections=_CONCURRENCY,
                )
                client = aioboto3.Session().client("s3", config=config)
                try:
                    self._client = await self._resources.enter_async_context(client)
                except ValueError:  # Its message repeats the setting, which may hold a secret.
                    raise ConfigurationError(
                        "The S3 endpoint or region is not valid. Write AWS_ENDPOINT_URL as "
                        "https://host:port, and AWS_DEFAULT_REGION as a name such as us-east-1."
                    ) from None
        return self._client
