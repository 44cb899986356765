"""The turn, which is what a chat's user waits for, beside Aegra."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from benchmarks import agent_servers
from benchmarks.lab import Lab
from benchmarks.report import at_least, at_most, figure, middle, number, ratios, table, targets

AGENT, DEEP_AGENT = "benchmarks.turn_agent", "benchmarks.turn_deep_agent"
PEER, API, BY_RUN, BY_NODE = (
    "Aegra with Redis",
    "stepstore api",
    "remote, by run",
    "remote, by node",
)
WAYS = {
    PEER: {"contender": "aegra"},
    "Aegra without Redis": {"contender": "aegra", "redis": False},
    API: {"contender": "stepstore"},
    BY_RUN: {"contender": "stepstore", "is_remote": True},
    BY_NODE: {"contender": "stepstore", "is_remote": True, "per": "node"},
}
_TARGETS = {API: (0.75, 0.5, 2), BY_RUN: (0.6, 0.5, 2.3), BY_NODE: (1, 0.75, 1.3)}


async def measure(
    lab: Lab,
    contender: str,
    agent: str = AGENT,
    *,
    is_remote: bool = False,
    per: str = "run",
    redis: bool = True,
    **client: object,
) -> dict:
    async with lab.arena(contender) as arena:
        if not is_remote:
            with agent_servers.serving(arena, agent, redis=redis, per=per) as address:
                return await arena.run("turn_client", address=address, **client)
        async with arena.beside("turn_worker", agent=agent, per=per) as worker:
            return await arena.run("turn_client", worker=worker["pid"], **client)


async def _compare(lab: Lab, ways: list[str], title: str, **settings: object) -> dict:
    results: dict[str, list[dict]] = {way: [] for way in ways}
    for _ in range(lab.rounds):
        for way in ways:
            results[way].append(await measure(lab, **WAYS[way], **settings))
    columns = {
        "First token, ms": ("first_token", 1000),
        "Turn, ms": ("turn", 1000),
        "After a pause, ms": ("paced_turn", 1000),
        "Turns a second": ("rate", 1),
    }
    if long := settings.get("long"):
        columns |= {f"Turn after {long}, ms": ("late_turn", 1000), "Its KB": ("bytes", 0.001)}
    rows = [
        [way, *(number(scale * middle(found, key)) for key, scale in columns.values())]
        for way, found in results.items()
    ]
    table(title, ["Way", *columns], rows)
    return results


def _over_peer(results: dict, way: str, key: str) -> float:
    return median(ratios(results[way], results[PEER], key))


async def turn(lab: Lab) -> None:
    """a streamed turn with a tool call, through the API and store.remote, beside Aegra"""
    results = await _compare(lab, list(WAYS), "A turn", long=lab.scaled(200))
    rows = []
    for way, (short, late, rate) in _TARGETS.items():
        rows += [
            at_most(f"{way}: turn", _over_peer(results, way, "turn"), short),
            at_most(f"{way}: late turn", _over_peer(results, way, "late_turn"), late),
            at_least(f"{way}: turns a second", _over_peer(results, way, "rate"), rate),
            at_most(f"{way}: bytes", _over_peer(results, way, "bytes"), 0.1),
        ]
    targets(f"Over {PEER}", rows)


async def deep_turn(lab: Lab) -> None:
    """the same turn in a deep agent"""
    await _compare(lab, [PEER, API, BY_RUN, BY_NODE], "A deep agent's turn", agent=DEEP_AGENT)


@contextmanager
def _default_temporal(lab: Lab) -> Iterator[None]:
    stack = lab.servers.stack

    def restart(*, is_tuned: bool) -> None:
        stack.temporal.stop()
        stack.temporal.is_tuned = is_tuned
        stack.start_temporal()

    restart(is_tuned=False)
    try:
        yield
    finally:
        restart(is_tuned=True)


async def default_turn(lab: Lab) -> None:
    """the turn on a Temporal server with default settings"""
    with _default_temporal(lab):
        results = await _compare(lab, [PEER, API, BY_RUN, BY_NODE], "On a default Temporal server")
    targets(f"Over {PEER}", [at_most(f"{BY_RUN}: turn", _over_peer(results, BY_RUN, "turn"), 1)])


async def turn_growth(lab: Lab) -> None:
    """the worker's CPU for turns 351 to 400 over turns 1 to 50, beside plain LangGraph's"""
    settings = {"long": max(lab.scaled(400), 8), "grows": True}
    plain = await lab.measure("plain", "turn_client", **settings)
    rows = [figure("Plain LangGraph: growth", plain["growth"])]
    for way in (BY_RUN, BY_NODE):
        ours = await measure(lab, **WAYS[way], **settings)
        rows += [
            figure(f"{way}: growth", ours["growth"]),
            at_most(f"{way}: over plain LangGraph's", ours["growth"] / plain["growth"], 1.3),
        ]
    targets("CPU for late turns, over early ones", rows)
