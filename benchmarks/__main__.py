"""python -m benchmarks [SUITE ...] [--data PATH]"""

import argparse
import asyncio
import os
import platform
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import servers
from benchmarks.lab import Lab
from benchmarks.suites import NEED_CHAT, SUITES


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure stepstore beside its peers, on throwaway local servers.",
        epilog="suites:\n" + "\n".join(f"  {n:14}{run.__doc__}" for n, run in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument(
        "--data",
        type=Path,
        help='conversations for the chat workload: one {"messages": [...]} a line, plain or .gz',
    )
    parser.add_argument("--rounds", type=int, default=3, help="rounds to take the median of")
    parser.add_argument("--quick", action="store_true", help="a tenth of the size, as a check")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if options.data and not options.data.is_file():
        parser.error(f"--data: {options.data} is not a file")
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    return options


async def run(lab: Lab, names: list[str]) -> list[str]:
    """Run the suites, and return those that broke. A missed target is a figure, not a failure."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    await lab.prepare()
    broken = []
    for name in names:
        if name in NEED_CHAT and not lab.data:
            print(f"\nSkipped {name}: it needs --data.")
            continue
        began = time.monotonic()
        try:
            await SUITES[name](lab)
        except Exception:
            traceback.print_exc()
            broken.append(name)
        print(f"\n({name} took {time.monotonic() - began:.0f} s)", flush=True)
    return broken


def main() -> None:
    options = parse()
    data = options.data and str(options.data.absolute())
    print(
        f"{os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}; "
        f"load {os.getloadavg()[0]:.1f}; rounds: {options.rounds}"
    )
    if options.quick:
        print("--quick: the targets are for the full size, so these results mean little.")
    if not data:
        print("No --data was given, so the chat workload is left out.")
    with servers.running() as started:
        lab = Lab(started, data, options.rounds, options.quick)
        broken = asyncio.run(run(lab, options.suites or list(SUITES)))
    if broken:
        sys.exit(f"These suites did not finish: {', '.join(broken)}")


if __name__ == "__main__":
    main()
