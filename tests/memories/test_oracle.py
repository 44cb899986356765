"""Seeded operations, compared with LangGraph's own Stores."""

import random

import pytest
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import AsyncPostgresStore

from tests.memories.support import INDEX, keys
from tests.support.codecs import ENCRYPTING

LABELS = ["a", "ab", "a-b", "B", "é", "%", "_", "a b", ":x", "$y"]
WORDS = [f"w{number}" for number in range(500)]


def path(rng, shortest):
    return tuple(rng.choices(LABELS[: rng.choice([2, 10])], k=rng.randint(shortest, 3)))


def value(rng):
    """Each text is new, since InMemoryStore cannot embed one twice in a batch."""
    text, *notes = (" ".join(rng.sample(WORDS, 3)) for _ in range(3))
    nested = {"city": rng.choice(["Oslo", "Lima"]), "floor": rng.randint(1, 2)}
    tags = rng.sample(["x", "y"], rng.randint(0, 2))
    return {"text": text, "notes": notes, "n": rng.randint(0, 9), "tags": tags, "home": nested}


def filter_of(rng):
    # Single digits, because AsyncPostgresStore orders numbers as text.
    operator = rng.choice(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"])
    choices = [
        None,
        {"n": rng.randint(0, 9)},
        {"n": {operator: rng.randint(0, 9)}},
        {"n": {"$gte": "2", "$lt": 7.5}, "tags": {"$ne": []}},
        {"tags": ["x", "y"]},
        {"home": {"$eq": {"floor": 1, "city": "Oslo"}}},
        {"absent": "x"},
    ]
    return rng.choice(choices)


def described(items):
    return [(item.namespace, item.key, item.value) for item in items if item]


@pytest.mark.parametrize("converter", [None, ENCRYPTING], ids=["plain", "codec"])
async def test_every_operation_gives_what_langgraphs_stores_give(
    open_store, database_url, converter
):
    ours = (await open_store(data_converter=converter)).memories(index=INDEX)
    memory, rng = InMemoryStore(index=INDEX), random.Random(f"seed {bool(converter)}")
    found = 0
    async with AsyncPostgresStore.from_conn_string(database_url, index=INDEX) as postgres:
        await postgres.setup()

        async def each(method, *args, **options):
            stores = ours, postgres, memory
            return [await getattr(store, method)(*args, **options) for store in stores]

        for _ in range(300):
            where, key, kind = path(rng, 1), rng.choice("klm"), rng.random()
            page = {"limit": rng.randint(1, 6), "offset": rng.randint(0, 2)}
            if kind < 0.35:
                await each("aput", where, key, value(rng))
            elif kind < 0.4:
                await each("adelete", where, key)
            elif kind < 0.5:
                got, *expected = await each("aget", where, key)
                assert [described([got])] * 2 == [described([item]) for item in expected]
            elif kind < 0.7:
                prefix, wanted = path(rng, 0)[:2], filter_of(rng)
                got, expected, _ = await each("asearch", prefix, filter=wanted, **page)
                assert described(got) == described(expected)
                got, _, expected = await each("asearch", prefix, filter=wanted, limit=1000)
                assert sorted(described(got)) == sorted(described(expected))
                found += len(got)
            elif kind < 0.85:
                options = {"query": " ".join(rng.sample(WORDS, 2)), "filter": filter_of(rng)}
                got, _, expected = await each("asearch", path(rng, 0)[:1], **options, **page)
                assert described(got) == described(expected)
                scores = [item.score for item in expected]
                assert [item.score for item in got] == pytest.approx(scores, abs=1e-5)
            else:
                ends = {
                    end: tuple(rng.choice([label, "*"]) for label in path(rng, 0)[:2])
                    for end in ("prefix", "suffix")
                }
                depth = rng.choice([None, 1, 2])
                # InMemoryStore also lists the namespaces that were only read, or are empty again.
                got, expected, _ = await each("alist_namespaces", **ends, max_depth=depth)
                assert got == sorted(expected)
                paged = await ours.alist_namespaces(**ends, max_depth=depth, **page)
                assert paged == got[page["offset"] :][: page["limit"]]
    assert found > 100


VALUES = {
    "nine": 9,
    "ten": 10.0,
    "text": "11",
    "date": "2026-03-01",
    "true": True,
    "one": 1,
    "null": None,
    "nul": "a\x00\\u0000",
    "nested": {"city": "Oslo", "floor": 2},
    "list": [1, True],
}
FILTERS = [
    ({"$gt": 9}, {"ten", "text"}),
    ({"$gt": "9"}, {"ten", "text", "nul"}),
    ({"$gte": "2026-01-01", "$lt": "2027"}, {"date"}),
    ({"$lt": None}, set()),
    (10, {"ten"}),
    (1, {"one"}),
    (True, {"true"}),
    (None, {"null", "missing"}),
    ({"$ne": None}, VALUES.keys() - {"null"}),
    ("a\x00\\u0000", {"nul"}),
    ({"city": "Oslo"}, {"nested"}),
    ({"floor": {"$lte": 2}}, {"nested"}),
    ({"$eq": {"city": "Oslo"}}, set()),
    ((1, True), {"list"}),
    ([1, 1], set()),
]


async def test_where_those_stores_differ_a_codec_changes_no_filter(open_store):
    field = "it's: $1 %s"
    for converter in (None, ENCRYPTING):
        memories = (await open_store(data_converter=converter)).memories(
            namespace=f"{not converter}"
        )
        await memories.aput(("a",), "missing", {})
        for key, given in VALUES.items():
            await memories.aput(("a",), key, {field: given})
        for wanted, expected in FILTERS:
            found = await memories.asearch(("a",), filter={field: wanted}, limit=20)
            assert set(keys(found)) == expected, (wanted, converter)
