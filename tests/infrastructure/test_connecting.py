"""The ways to reach Postgres, and what a wrong one says."""

import asyncio
import logging
from urllib.parse import quote, urlsplit

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from stepstore import Stepstore
from stepstore.errors import ConfigurationError, StepstoreError, UnavailableError
from stepstore.local.process import HOST, free_ports
from tests.infrastructure.servers import write_certificate
from tests.infrastructure.usage import assert_round_trip, discard, load, refusal, save
from tests.support.agents import chat, chat_graph, run_agent


def filled(form, server):
    return form.format(
        login=server.login,
        tcp=f"{server.login}@{HOST}:{server.port}",
        port=server.port,
        closed=free_ports([0])[0],
        folder=server.folder,
        quoted_folder=quote(str(server.folder), safe=""),
        password=server.login.partition(":")[2],
    )


@pytest.mark.parametrize(
    "form",
    [
        "postgres://{tcp}/postgres",
        "postgresql+asyncpg://{tcp}/postgres?ssl=require",
        "postgresql://{tcp}/postgres?sslmode=require&channel_binding=require&connect_timeout=30",
        "postgresql://{login}@localhost:{port}/postgres"
        "?sslmode=verify-full&sslrootcert={folder}/server.crt",
        "postgresql://{login}@/postgres?host={folder}&port={port}",
        "postgresql://{login}@:{port}/postgres?host={folder}",
        "postgresql://{login}@{quoted_folder}:{port}/postgres",
        "postgresql:///postgres?host={folder}&port={port}&user=app&password={password}",
        "postgresql://{login}@127.0.0.1:{closed},127.0.0.1:{port}/postgres",
        "postgresql://{login}@127.0.0.1:{closed},localhost:{port}/postgres"
        "?target_session_attrs=read-write",
    ],
)
async def test_each_form_of_url_connects_and_logs_no_password(tls_postgres, form, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "sqlalchemy")
    url = filled(form, tls_postgres)
    await Stepstore(url).migrate()
    await assert_round_trip(url)
    assert caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("form", "cause", "remedy"),
    [
        ("mysql://{tcp}/postgres", "not a valid Postgres URL", "Write it as"),
        ("postgresql://app:a@hunter2@127.0.0.1:{port}/postgres", "not a valid", "percent-encoded"),
        ("postgresql://app:a@hunter2?b@127.0.0.1:{port}/x", "not a valid", "percent-encoded"),
        ("postgresql://app:hunter2/postgres", "cannot be read", "Write it as"),
        ("postgresql://{login}@127.0.0.1:99999/postgres", "cannot be read", "Write it as"),
        ("postgresql://{login}@/postgres?host={folder}&port=x", "cannot be read", "Write it as"),
        ("postgresql://app:hunter2@127.0.0.1:{port}/postgres", "refused", "user and password"),
        ("postgresql://{tcp}/absent", '"absent" does not exist', "Create that database"),
        ("postgresql://{tcp}/postgres?sslmode=disable", "no encryption", "sslmode"),
        ("postgresql://{tcp}/postgres?sslmode=always", "sslmode", "options in the URL"),
        ("postgresql://{tcp}/postgres?gssencmode=require", "GSSAPI", "sslmode=require"),
        ("postgresql://{tcp},127.0.0.1:x/postgres", "cannot be read", "Write it as"),
        ("postgresql://app:1,hunter2?b@127.0.0.1:{port}/postgres", "refused", "user and password"),
        ("postgresql://{tcp}/postgres?colour=red", "colour", "options in the URL"),
        ("postgresql://{tcp}/postgres?sslmode=verify-ca&sslrootcert={folder}/x", "/x", "URL"),
        ("postgresql://{tcp}/template1", "has not been set up", "stepstore migrate"),
    ],
)
async def test_a_wrong_url_gives_cause_and_remedy(tls_postgres, form, cause, remedy):
    line = await refusal(ConfigurationError, filled(form, tls_postgres), secret="hunter2")
    assert cause in line
    assert remedy in line


async def test_a_certificate_from_another_authority_is_refused(tls_postgres, tmp_path):
    write_certificate(tmp_path / "other.crt")
    url = f"{tls_postgres.url}?sslmode=verify-ca&sslrootcert={tmp_path}/other.crt"
    assert "certificate verify failed" in await refusal(ConfigurationError, url, secret="hunter2")


async def test_channel_binding_keeps_a_stricter_sslmode(tls_postgres, monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    monkeypatch.setenv("PGSSLROOTCERT", str(tls_postgres.certificate))
    url = f"{tls_postgres.url}?channel_binding=require"
    assert "mismatch" in await refusal(ConfigurationError, url, secret="hunter2")


async def test_channel_binding_never_falls_back_to_plain_text(database_url):
    with pytest.raises(StepstoreError, match="rejected SSL"):
        await Stepstore(f"{database_url}?channel_binding=require").open()


@pytest.mark.parametrize(
    ("option", "name"), [("", "stepstore"), ("?application_name=mine", "mine")]
)
async def test_connections_carry_a_name(database_url, open_store, sql, option, name):
    await open_store(database_url + option)
    names = "SELECT application_name FROM pg_stat_activity WHERE datname = current_database()"
    assert set(await sql.column(names)) == {"", name}


async def test_an_unreachable_server_is_named():
    (port,) = free_ports([0])
    url = f"postgresql://app:hunter2@{HOST}:{port}/agents"
    line = await refusal(UnavailableError, url, secret="hunter2")
    assert f"{HOST}:{port}/agents" in line
    assert "Check that it is running" in line


async def test_a_users_engine_is_used_and_left_open(database_url):
    passwords = []

    def fresh_password():
        passwords.append(urlsplit(database_url).password)
        return passwords[-1]

    url = database_url.replace(f":{urlsplit(database_url).password}", "")
    engine = create_async_engine(
        url.replace("postgresql", "postgresql+asyncpg"), connect_args={"password": fresh_password}
    )
    try:
        await assert_round_trip(engine)
        assert engine.pool.checkedout() == 0
        opened = len(passwords)
        async with engine.connect() as connection:
            assert await connection.scalar(text("SELECT count(*) FROM stepstore.sessions")) == 1
        assert len(passwords) == opened > 0
    finally:
        await engine.dispose()


async def test_many_writers_share_pgbouncer(pooled_url, open_store):
    await asyncio.gather(*(Stepstore(pooled_url, schema="pooled").migrate() for _ in range(2)))
    writer, reader = [await open_store(pooled_url, schema="pooled") for _ in range(2)]
    threads = [f"thread-{number}" for number in range(40)]
    saved = await asyncio.gather(*(save(writer, thread) for thread in threads))
    assert await asyncio.gather(*(load(reader, thread) for thread in threads)) == saved
    assert (await discard(writer, threads[0])).deleted.count


async def test_an_agent_runs_through_pgbouncer(pooled_url, open_store, connect, sql, caplog):
    store = await open_store(pooled_url)
    client = await connect(store)
    result = await run_agent(client, chat_graph(), chat(4, 5000, thread="t", saver="workflow"))
    assert await sql("SELECT status, delta FROM stepstore.steps ORDER BY step") == [
        {"status": "completed", "delta": {"messages": [message]}} for message in result["messages"]
    ]
    assert (await store.verify(client, deep=True)).ok
    assert "prepared statement" not in caplog.text
