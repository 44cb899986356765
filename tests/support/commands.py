import asyncio
import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]

_forks = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = ["stepstore.cli", "stepstore.store", "aioboto3", "alembic.command"]


@dataclass
class Finished:
    code: int
    out: str
    err: str


async def stepstore_command(database_url, *arguments, **environment):
    """Run the real command in a process of its own.

    That is forked from one which has done the imports, since they take most of a command's time.
    """
    if database_url:
        environment["STEPSTORE_DATABASE_URL"] = database_url
    _forks.set_forkserver_preload(_SLOW_IMPORTS)
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        given = [str(each) for each in arguments], os.environ | environment, out, err
        process = _forks.Process(target=_main, args=given, daemon=True)
        await asyncio.to_thread(process.start)
        try:
            await asyncio.to_thread(process.join)
        finally:
            process.kill()
        return Finished(process.exitcode, out.read_bytes().decode(), err.read_bytes().decode())


def _main(arguments, environment, out, err):
    from stepstore.cli import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    for number, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["stepstore", *arguments]
    main()
