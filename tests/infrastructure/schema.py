"""Writes stepstore/database/schema.sql from the migrations: python -m tests.infrastructure.schema"""

import asyncio
import re
import tempfile
from pathlib import Path

from stepstore import Stepstore, database
from stepstore.local import LocalStack
from tests.support.servers import Sql, isolate_environment

FILE = Path(database.__file__).with_name("schema.sql")
_HEADER = """\
-- The schema as the migrations leave it: functions, tables, views, indexes and triggers.
-- tables.py, beside this file, says what each table and column is for.
-- Do not edit this. Change the newest revision, and run `python -m tests.infrastructure.schema`.

"""
_NOISE = re.compile(r"(?m)^(--.*|SET .*|SELECT pg_catalog\.set_config.*|\\(un)?restrict .*)\n")


def current(url):
    dump = Sql(url).dump("--schema-only", "--no-owner", "--no-privileges").decode()
    return _HEADER + re.sub(r"\n{3,}", "\n\n", _NOISE.sub("", dump)).strip() + "\n"


if __name__ == "__main__":
    isolate_environment()
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o755)  # Postgres may run as another user.
        with LocalStack(Path(home), usual_ports=False) as stack:
            stack.start_postgres()
            asyncio.run(Stepstore(stack.database_url).migrate())
            FILE.write_text(current(stack.database_url))
