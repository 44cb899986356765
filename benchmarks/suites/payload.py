"""The largest payloads."""

from benchmarks.lab import Lab
from benchmarks.report import MB, at_most, figure, middle, targets
from benchmarks.suites.core import OURS


async def payload(lab: Lab) -> None:
    """a 100 MB payload's round trip: memory, and stalls of the event loop"""
    size = lab.scaled(100) * MB
    work = {"job": "payload", "size": size}
    results = await lab.compare(
        {
            f"{name}, {kind}": {"contender": name, "text": text, **work}
            for name in OURS
            for kind, text in (("hex text", True), ("random bytes", False))
        }
    )
    rows = []
    for name, found in results.items():
        rows.append(figure(f"{name}: time", middle(found, "seconds"), "s"))
        rows.append(at_most(f"{name}: memory over size", middle(found, "growth") / size, 5))
        rows.append(at_most(f"{name}: longest stall", middle(found, "stall") * 1000, 100, "ms"))
    results = await lab.compare(
        {
            f"A node's result, {kind}": {"contender": "stepstore", "messages": count, **work}
            for kind, count in (("1,000 messages", 1000), ("one string", 1))
        }
    )
    for name, found in results.items():
        rows.append(at_most(f"{name}: longest stall", middle(found, "stall") * 1000, 100, "ms"))
    targets(f"A {size // MB} MB payload", rows)
