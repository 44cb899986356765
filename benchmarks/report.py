"""Tables of figures, each beside its target."""

from collections.abc import Iterable, Sequence
from statistics import median

MB = 1_000_000


def table(title: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(head), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n## {title}\n")
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


def targets(title: str, rows: Iterable[Sequence[object]]) -> None:
    table(title, ["Figure", "Measured", "Target", "Result"], rows)


def at_most(name: str, value: float, limit: float, unit: str = "") -> list[str]:
    return [name, number(value, unit), f"at most {limit:g} {unit}", _verdict(value <= limit)]


def at_least(name: str, value: float, limit: float, unit: str = "") -> list[str]:
    return [name, number(value, unit), f"at least {limit:g} {unit}", _verdict(value >= limit)]


def figure(name: str, value: float, unit: str = "") -> list[str]:
    return [name, number(value, unit), "", ""]


def number(value: float, unit: str = "") -> str:
    digits = 0 if isinstance(value, int) or abs(value) >= 100 else 3 if abs(value) < 1 else 2
    return f"{value:,.{digits}f} {unit}".rstrip()


def middle(results: Iterable[dict], key: str) -> float:
    return median(result[key] for result in results)


def ratios(ours: Sequence[dict], theirs: Sequence[dict], key: str = "seconds") -> list[float]:
    """Round by round, so that a slow spell of the machine counts on both sides."""
    return [one[key] / other[key] for one, other in zip(ours, theirs, strict=True)]


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
