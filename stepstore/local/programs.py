"""Installs server programs from conda-forge."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import platformdirs

from stepstore._util.concurrency import Progress, silent
from stepstore._util.text import first_line
from stepstore.errors import UnavailableError

# The major version of Postgres is fixed, because a data folder opens only under its own.
POSTGRES = "postgresql 18.*"
TEMPORAL = "temporalio-cli >=1.7"
SEAWEEDFS = "seaweedfs >=4"
_EXTENSIONS = {POSTGRES: ["pgvector >=0.8"]}


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def default_home() -> Path:
    # Postgres refuses to run as root, and no other user can read root's home folder.
    return Path("/var/lib/stepstore") if is_root() else platformdirs.user_data_path("stepstore")


def install(spec: str, say: Progress = silent) -> Path:
    """The `bin` folder of a conda-forge package, which is installed on first use."""
    name = spec.split()[0]
    programs = default_home() / "programs"
    done = programs / name / ".installed"
    specs = [spec, *_EXTENSIONS.get(spec, ())]

    def is_installed() -> bool:
        """The file lists the extensions, so that an older installation gets a new one."""
        return done.exists() and done.read_text().splitlines() == specs[1:]

    if not is_installed():
        make_public_folder(programs)
        with filelock.FileLock(programs / ".lock"):
            if not is_installed():
                say(f"Installing {name} from conda-forge (first use only)")
                with ThreadPoolExecutor(1) as thread:  # The caller may be in an event loop.
                    thread.submit(asyncio.run, _install(specs, done.parent)).result()
                done.write_text("\n".join(specs[1:]))
    return done.parent / "bin"


def make_public_folder(folder: Path) -> None:
    """Create a folder that the Postgres user can enter, whatever the umask."""
    if not folder.exists():
        make_public_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)


async def _install(specs: list[str], prefix: Path) -> None:
    import rattler

    umask = os.umask(0o022)
    try:
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(
            records, prefix, cache_dir=prefix.parent / ".packages", show_progress=False
        )
    except Exception as error:
        raise UnavailableError(
            f"Cannot install {specs[0]} from conda-forge for {sys.platform}: {first_line(error)}. "
            "Check the network, or set STEPSTORE_DATABASE_URL to use your own servers."
        ) from error
    finally:
        os.umask(umask)
