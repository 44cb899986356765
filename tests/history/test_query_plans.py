"""A question about a few sessions reads no rows of the others."""

import json

from tests.retention.test_waiting import ask, draft, line

OTHER_RUNS = """
INSERT INTO stepstore._run (id, session, started_at, all_activities)
SELECT gen_random_uuid(), id, now(), false FROM stepstore._scope, generate_series(1, 5000)
WHERE name = 'other'
"""


async def run(store, name, builder):
    config = {"configurable": {"thread_id": name}}
    await builder.compile(store.checkpointer()).ainvoke({"messages": ["Hello"]}, config)


async def scans(sql, query, *tables):
    def within(node):
        if node.get("Relation Name") in tables:
            yield node
        for child in node.get("Plans", ()):
            yield from within(child)

    plan = await sql.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")
    return list(within(json.loads(plan)[0]["Plan"]))


async def test_listing_the_waiting_sessions_sums_up_no_other(store, sql):
    for name in range(20):
        await run(store, name, line(draft, ask) if name == 7 else line(draft))
    query = "SELECT * FROM stepstore.sessions WHERE status = 'waiting'"
    found = await scans(sql, query, "_attempt", "_checkpoint")
    assert 1 <= max(scan["Actual Loops"] for scan in found) < 5


async def test_a_session_is_summed_up_and_read_without_the_runs_of_others(store, sql):
    for name in ["wanted"] * 30 + ["other"]:
        await run(store, name, line(draft))
    await sql(OTHER_RUNS)
    await sql("ANALYZE")
    for view in ("sessions", "messages", "tool_calls"):
        query = f"SELECT * FROM stepstore.{view} WHERE session_id = 'wanted'"
        found = await scans(sql, query, "_run")
        read = (scan["Actual Rows"] + scan.get("Rows Removed by Filter", 0) for scan in found)
        assert max(read) == 1, view
