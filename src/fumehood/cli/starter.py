"""The fumehood.toml that `fumehood init` writes."""

import glob
import os
import re
import shlex
import shutil

from fumehood.errors import UsageError
from fumehood.policy.actions import toml
from fumehood.workspace.project import read_small

_MANIFESTS = {
    "python": ("pyproject.toml", "requirements.txt", "setup.py", "Pipfile"),
    "node": ("package.json",),
    "rust": ("Cargo.toml",),
    "go": ("go.mod",),
}
_MAY_NAME_A_DATABASE = (
    ".env.example",
    "compose.yaml",
    "compose.yml",
    "docker-compose.yml",
    "docker-compose.yaml",
)
_POSTGRES = rb'(?i)postgres|psycopg|asyncpg|pg8000|"pg"|jackc/pgx|lib/pq'
_STARTER = """\
# What a sandbox over this project may do. After an edit, run `fumehood trust`.

[network]
presets = {presets}  # just what installing needs: python, node, rust, go, github
# allow = ["docs.example.com"]  # hosts that it may read from
# write = ["staging.example.com"]  # hosts that it may write to as well
# host_ports = [3000]  # this machine's ports, at the sandbox's localhost; for a database, prefer a [template]

[workspace]
# show = ["fixtures/big.db"]  # ignored files that it should see

[limits]
# memory = "8GiB"
# timeout = "1h"
"""
_DATABASE = """
# Each sandbox gets a PostgreSQL of its own, so that no agent needs a way to yours.
[template]
path = [{programs}]
env = {{ DATABASE_URL = "postgresql://agent@localhost/app", PGHOST = "localhost", PGDATABASE = "app" }}
inputs = {inputs}
setup = [
    "initdb --no-sync --auth trust --encoding UTF8 ~/db",
    "pg_ctl start --silent --pgdata ~/db --log /tmp/db.log -o '-k /tmp'",
    "createdb app",{seed}
    "pg_ctl stop --silent --pgdata ~/db",
]

[template.services.db]
command = "rm -f ~/db/postmaster.pid; exec postgres -D ~/db -k '' -c fsync=off"
ready = "pg_isready"
"""


def uses_postgres() -> bool:
    files = (*(file for each in _MANIFESTS.values() for file in each), *_MAY_NAME_A_DATABASE)
    return any(re.search(_POSTGRES, read_small(file) or b"") for file in files)


def _programs() -> str:
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), key=lambda path: (len(path), path))
    if not (found := debian[-1] if debian else shutil.which("initdb")):
        raise UsageError(
            "PostgreSQL's server is not installed; install it, as by `sudo apt install postgresql`"
        )
    return os.path.dirname(os.path.realpath(found))


def _seeding(dump: str) -> str:
    if (start := read_small(dump, 5)) is None or os.path.relpath(dump).startswith("../"):
        raise UsageError(f"{dump} is not a file within this project")
    file = shlex.quote(f"./{os.path.relpath(dump)}")
    if start == b"PGDMP":
        return f"pg_restore --no-owner --no-privileges --exit-on-error --dbname app {file}"
    return f"set -o pipefail; gzip -cdf {file} | psql --quiet -v ON_ERROR_STOP=1"


def starter(*, postgres: bool, dump: str | None) -> str:
    presets = [name for name, files in _MANIFESTS.items() if any(map(os.path.exists, files))]
    text = _STARTER.format(presets=toml(presets))
    if not postgres:
        return text
    seed, inputs = (
        (f"\n    {toml(_seeding(dump))},", [glob.escape(os.path.relpath(dump))]) if dump else ("", [])
    )
    if dump:  # a dump is usually ignored
        text = re.sub(r"# show = \S+", lambda _: f"show = {toml(inputs)}", text)
    return text + _DATABASE.format(programs=toml(_programs()), inputs=toml(inputs), seed=seed)
