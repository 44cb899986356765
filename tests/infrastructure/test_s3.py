"""MinIO and SeaweedFS. A proxy in front gives them the quirks of other stores."""

import asyncio
import os
import re
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import pytest
from aiohttp import web

from stepstore.errors import BlobError, ConfigurationError, StepstoreError, UnavailableError
from stepstore.local.process import HOST
from stepstore.storage_driver.s3 import S3Bodies
from tests.infrastructure.usage import assert_round_trip, discard, load, refusal, save
from tests.support.proxy import S3Proxy, s3_error
from tests.support.servers import bucket_contents

on_both = pytest.mark.parametrize("s3", ["minio", "seaweedfs"], indirect=True)


@dataclass
class Bucket:
    name: str
    client: Any
    proxy: S3Proxy

    @property
    def url(self):
        return f"s3://{self.name}/prefix"

    def contents(self):
        return bucket_contents(self.client, self.name)

    def versions(self):
        listed = self.client.list_object_versions(Bucket=self.name)
        return listed.get("Versions", []) + listed.get("DeleteMarkers", [])

    def keep_versions(self):
        self.client.put_bucket_versioning(
            Bucket=self.name, VersioningConfiguration={"Status": "Enabled"}
        )


@pytest.fixture
async def s3(request, stack, s3_server, minio_server, monkeypatch):
    server = stack if getattr(request, "param", None) == "seaweedfs" else minio_server
    async with S3Proxy(server.aws_environment["AWS_ENDPOINT_URL_S3"]) as proxy:
        for name, value in (
            server.aws_environment | {"AWS_ENDPOINT_URL_S3": proxy.endpoint}
        ).items():
            monkeypatch.setenv(name, value)
        bucket = Bucket(f"test-{uuid4().hex}", server.s3_client(), proxy)
        bucket.client.create_bucket(Bucket=bucket.name)
        yield bucket


@pytest.fixture
async def store(s3, open_store):
    return await open_store(s3_url=s3.url)


async def assert_full_life(s3, store, open_store):
    value = await save(store, "thread")
    assert s3.contents()
    assert await load(await open_store(s3_url=s3.url), "thread") == value
    assert (await discard(store, "thread")).failures == {}
    assert s3.contents() == {}


@on_both
async def test_bodies_are_stored_read_and_deleted(s3, store, open_store):
    await assert_full_life(s3, store, open_store)


async def test_a_store_that_rejects_the_newer_checksums(s3, store, open_store):
    async def reject(request):
        if re.search("x-amz-(sdk-)?checksum|x-amz-trailer", " ".join(request.headers), re.I):
            return s3_error(400, "InvalidArgument")
        return None

    s3.proxy.fault = reject
    await assert_full_life(s3, store, open_store)


@on_both
async def test_a_body_that_is_damaged_on_its_way_is_sent_again(s3, store, open_store):
    answers = []

    async def damage_once(request):
        if request.method == "PUT" and not answers:
            answers.append(await s3.proxy.forward(request, (await request.read())[::-1]))
            return answers[0]
        return None

    s3.proxy.fault = damage_once
    value = await save(store, "thread")
    assert answers[0].status == 400
    assert await load(await open_store(s3_url=s3.url), "thread") == value


async def test_a_bucket_with_object_lock_is_written_and_gc_says_why_objects_stay(s3, open_store):
    name, rule = f"{s3.name}-locked", {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    s3.client.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    s3.client.put_object_lock_configuration(
        Bucket=name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    store = await open_store(s3_url=f"s3://{name}")
    assert await save(store, "thread") == await load(await open_store(), "thread")
    (why,) = (await discard(store, "thread")).failures.values()
    assert "WORM protected" in why


async def test_a_named_endpoint_gets_path_style_addresses(s3, database_url, monkeypatch):
    # An IP address always gets path-style addresses, so this uses a host name.
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.proxy.endpoint.replace(HOST, "localhost"))
    places = set()

    async def watch(request):
        places.add((request.url.host, request.path.split("/")[1]))

    s3.proxy.fault = watch
    await assert_round_trip(database_url, s3_url=s3.url)
    assert places == {("localhost", s3.name)}


async def test_without_the_right_to_list(s3, open_store):
    async def deny(request):
        lists = request.method in ("GET", "HEAD") and request.path.strip("/") == s3.name
        answer = await s3.proxy.forward(request)
        return s3_error(403, "AccessDenied") if lists or answer.status == 404 else answer

    s3.proxy.fault = deny
    await assert_full_life(s3, await open_store(s3_url=s3.url), open_store)
    await save(await open_store(s3_url=s3.url), "lost")
    for key in s3.contents():
        s3.client.delete_object(Bucket=s3.name, Key=key)
    with pytest.raises(BlobError, match=r"is missing, or this role may not read it.*ListBucket"):
        await load(await open_store(s3_url=s3.url), "lost")


async def test_an_archived_object_names_its_storage_class(s3, store, open_store):
    await save(store, "thread")
    reader = await open_store(s3_url=s3.url)

    async def archived(request):
        return s3_error(403, "InvalidObjectState")

    s3.proxy.fault = archived
    with pytest.raises(BlobError, match=r"archive storage class.*Restore it"):
        await load(reader, "thread")


_EXPIRE = "<Expiration><Days>30</Days></Expiration>"
_MOVE = "<Transition><Days>30</Days><StorageClass>{}</StorageClass></Transition>"


async def test_doctor_names_the_lifecycle_rules_that_would_lose_bodies(s3, store, namespace):
    rules = {
        "everything": f"<Filter></Filter>{_EXPIRE}",
        "older form": f"<Prefix>pre</Prefix>{_EXPIRE}",
        "archive": f"<Filter><And><Prefix>prefix/</Prefix></And></Filter>{_MOVE.format('GLACIER')}",
        "readable": f"<Filter></Filter>{_MOVE.format('GLACIER_IR')}",
        "elsewhere": f"<Filter><Prefix>logs/</Prefix></Filter>{_EXPIRE}",
        "tagged": f"<Filter><Tag><Key>a</Key><Value>b</Value></Tag></Filter>{_EXPIRE}",
        "off": f"<Filter></Filter>{_EXPIRE}",
    }

    async def with_rules(request):  # MinIO accepts no transition without a second store.
        if "lifecycle" in request.query:
            listed = "".join(
                f"<Rule><ID>{name}</ID><Status>{'Disabled' if name == 'off' else 'Enabled'}</Status>"
                f"{rule}</Rule>"
                for name, rule in rules.items()
            )
            return web.Response(text=f"<LifecycleConfiguration>{listed}</LifecycleConfiguration>")
        return None

    async def check():
        return next(each for each in await store.doctor() if each.name == "s3")

    assert (await check()).status == "ok"
    real = {"ID": "real", "Status": "Enabled", "Filter": {"Prefix": ""}, "Expiration": {"Days": 9}}
    s3.client.put_bucket_lifecycle_configuration(
        Bucket=s3.name, LifecycleConfiguration={"Rules": [real]}
    )
    assert (await check()).status == "failed"
    s3.proxy.fault = with_rules
    assert "['everything', 'older form', 'archive']" in (await check()).detail


async def test_more_than_a_thousand_deletes_are_batched(s3):
    objects, deletes = S3Bodies(s3.url), []

    async def count(request):
        if request.method != "PUT":
            deletes.append((await request.read()).count(b"<Key>"))

    s3.proxy.fault = count
    urls = [objects.new_url("store") for _ in range(1050)]
    try:
        await asyncio.gather(*(objects.put(url, b"body") for url in urls))
        assert await objects.delete(urls) == {}
    finally:
        await objects.close()
    assert deletes == [1000, 50]
    assert s3.contents() == {}


async def test_a_key_that_fails_inside_a_200_is_tried_again_later(s3, store):
    await save(store, "thread")
    (key,) = s3.contents()

    async def refuse(request):
        if "delete" in request.query:
            error = f"<Error><Key>{key}</Key><Code>AccessDenied</Code></Error>"
            return web.Response(text=f"<DeleteResult>{error}</DeleteResult>")
        return s3_error(403, "AccessDenied") if request.method == "DELETE" else None

    s3.proxy.fault = refuse
    failures = (await discard(store, "thread")).failures
    assert "AccessDenied" in failures[f"s3://{s3.name}/{key}"]
    assert key in s3.contents()
    s3.proxy.fault = None
    assert (await store.gc(apply=True)).failures == {}
    assert s3.contents() == {}


@pytest.mark.parametrize("answer", [(501, "NotImplemented"), (400, "MalformedXML")])
async def test_a_store_with_no_batch_delete(s3, store, open_store, answer):
    async def refuse(request):
        return s3_error(*answer) if "delete" in request.query else None

    s3.proxy.fault = refuse
    await assert_full_life(s3, store, open_store)


@on_both
async def test_gc_and_erase_leave_no_version(s3, store):
    s3.keep_versions()
    for thread in ("collected", "erased"):
        await save(store, thread)
    assert len(s3.versions()) == 2
    assert (await discard(store, "collected")).failures == {}
    assert len(s3.versions()) == 1
    await store.erase("erased", apply=True)
    assert s3.versions() == []


async def test_versions_that_may_not_be_deleted_are_reported(s3, store):
    async def refuse(request):
        return s3_error(403, "AccessDenied") if "versionId" in request.query else None

    s3.keep_versions()
    s3.proxy.fault = refuse
    for thread in ("collected", "erased"):
        await save(store, thread)
    (why,) = (await discard(store, "collected")).failures.values()
    assert re.search("the versions of .*AccessDenied", why)
    with pytest.raises(StepstoreError, match=r"the versions of .*AccessDenied"):
        await store.erase("erased", apply=True)
    s3.proxy.fault = None
    assert (await store.gc(apply=True)).failures == {}
    assert s3.versions() == []


async def test_only_this_stores_objects_are_deleted(s3, store, open_store, new_database):
    other_url = await new_database()
    value = await save(await open_store(other_url, s3_url=s3.url), "thread")
    theirs = s3.contents()
    await save(store, "thread")
    (ours,) = s3.contents().keys() - theirs.keys()
    for key in ("report.csv", "prefix/report.csv", f"{ours}.backup"):
        theirs[key] = b"theirs"
        s3.client.put_object(Bucket=s3.name, Key=key, Body=b"theirs")
    s3.keep_versions()
    await save(store, "erased")
    await discard(store, "thread")
    await store.erase("erased", apply=True)
    assert s3.contents() == theirs
    assert await load(await open_store(other_url, s3_url=s3.url), "thread") == value


@on_both
async def test_a_missing_bucket_is_named(s3, database_url):
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    line = await refusal(ConfigurationError, database_url, s3_url="s3://absent/x", secret=secret)
    assert "'absent' does not exist. Create it" in line


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"), ("AWS_ENDPOINT_URL_S3", "endpoint")],
)
async def test_a_wrong_aws_setting_is_refused(s3, database_url, monkeypatch, variable, cause):
    monkeypatch.setenv(variable, "hunter2 x")
    line = await refusal(ConfigurationError, database_url, s3_url=s3.url, secret="hunter2")
    assert cause in line
    assert "AWS_" in line


async def test_a_wrong_s3_url_is_refused(database_url):
    url = "s3://key:hunter2@bucket/prefix"
    line = await refusal(ConfigurationError, database_url, s3_url=url, secret="hunter2")
    assert "s3://bucket/prefix" in line


async def test_an_unreachable_endpoint_is_named(s3, database_url):
    await s3.proxy.stop()
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    line = await refusal(UnavailableError, database_url, s3_url=s3.url, secret=secret)
    await s3.proxy.start()
    assert s3.proxy.endpoint in line
    assert "Check AWS_ENDPOINT_URL" in line
