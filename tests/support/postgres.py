"""A throwaway PostgreSQL cluster on a Unix socket."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy

from support.servers import missing
from tokenlane.apis.openai.store.database import resolve_url


@contextmanager
def postgres():
    """Yields the URL of its server, with no database name."""
    found = [
        *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True),
        shutil.which("initdb"),
    ]
    if not found[0]:
        missing("PostgreSQL")
    owner = {"user": "postgres"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if owner:
            shutil.chown(folder, "postgres")

        def run(program, *arguments):
            command = [Path(found[0]).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=folder, **owner)

        run("initdb", "--auth=trust", "--username=test", "--no-sync")
        run("pg_ctl", "start", "-l", f"{folder}/log", "-o", f"-k {folder} -c listen_addresses=''")
        try:
            yield f"postgresql://test@/{{}}?host={folder}"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


def sql(url, statement):
    engine = sqlalchemy.create_engine(
        resolve_url(url), isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool
    )
    with engine.connect() as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None
