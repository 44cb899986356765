"""What can be held, and what the log gives away."""

import json
from uuid import uuid4

import asyncpg
import pytest

from stepstore import Stepstore, migrations
from stepstore._util.text import name_digest
from stepstore.errors import RefusedError
from tests.retention.support import put, save
from tests.support.agents import chat
from tests.support.commands import ROOT
from tests.support.servers import Sql

LOG = "SELECT details FROM stepstore.retention_log ORDER BY started_at"
DIGEST = "SELECT stepstore.log_digest($1, $2)"


async def test_only_a_session_can_be_held(send_courier, store):
    for thread in ("one", "two"):
        await send_courier("shared", job=chat(1, 5000, thread=thread, saver="workflow"))
    await put(store, "text", "sessionless")
    with pytest.raises(RefusedError, match="has served no session"):
        await store.hold("sessionless")
    for _ in range(2):
        with pytest.raises(RefusedError, match="sessions that it served: one, two"):
            await store.hold("shared")
        await store.prune(older_than="0s", apply=True)
    assert await store.holds() == []

    await store.hold("one")
    with pytest.raises(RefusedError, match="session one is held"):
        await store.erase("one", also=["two"], delete_workflows=True, apply=True)


async def test_only_an_operator_can_match_an_id_with_the_log(store, sql):
    name = "123456-é"
    await save(store, name, "text")
    await store.hold(name)
    await store.release(name)
    await store.erase(name, apply=True)
    held, released, erased = await sql.column(LOG)
    digest = await sql.value(DIGEST, "default", name)
    assert [held["session"], released["session"], *erased["sessions"]] == [digest] * 3
    assert digest != str(name_digest("default", name))
    page = (ROOT / "docs/guides/erasing.md").read_text()
    documented = page.rpartition("```sql")[2].partition("```")[0]
    assert [len(await sql(documented.replace("patient-7", n))) for n in (name, "other")] == [1, 0]

    role = f"analyst_{uuid4().hex}"
    analyst = await asyncpg.connect(sql.url)
    try:
        await analyst.execute(
            f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA stepstore TO {role}; "
            f"GRANT SELECT ON stepstore.retention_log TO {role}; SET ROLE {role}"
        )
        assert json.loads(await analyst.fetchval(LOG)) == held
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await analyst.fetchval(DIGEST, "default", name)
    finally:
        await analyst.close()


async def test_the_upgrade_keys_old_digests_and_moves_holds_to_sessions(new_database, open_store):
    url = await new_database("template0")
    old, plain = Sql(url), name_digest("default", "123456")
    first_revision = migrations.migration_sql().partition("-- Running upgrade 0001")[0]
    connection = await asyncpg.connect(url)
    await connection.execute(f"""{first_revision}
        INSERT INTO stepstore._scope (id, digest, active_at, key_sealed, key, namespace, name)
        VALUES (1, gen_random_uuid(), now(), false, '', 'default', 'thread'),
            (2, gen_random_uuid(), NULL, false, '', 'default', 'workflow');
        INSERT INTO stepstore._run (id, session, workflow, started_at, all_activities)
        VALUES (gen_random_uuid(), 1, 2, now(), false);
        INSERT INTO stepstore._hold (session, reason) VALUES (2, 'audit');
        INSERT INTO stepstore._log (id, action, details)
        VALUES (gen_random_uuid(), 'erase', '{{"sessions": ["{plain}"], "steps": 3}}');
    """)
    await connection.close()

    assert await Stepstore(url).migrate() == "0001"

    holds = await (await open_store(url)).holds()
    assert [(hold.session_id, hold.reason) for hold in holds] == [("thread", "audit")]
    digest = await old.value(DIGEST, "default", "123456")
    assert await old.column(LOG) == [{"sessions": [digest], "steps": 3}]
    assert digest not in (None, str(plain))
