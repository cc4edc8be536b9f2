"""The benchmark databases. Each workload is loaded once, and each run deletes from a fresh copy of it."""

import functools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

WORKLOADS = Path(__file__).parent.parent
SERVER = os.environ["DATABASE_URL"].rpartition("/")[0]
COPY = "bench_copy"


def sql(database: str, *statements: str, options: tuple[str, ...] = ()) -> str:
    commands = [part for statement in statements for part in ("-c", statement)]
    call = ["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", *options, *commands, f"{SERVER}/{database}"]
    quiet = os.environ | {"PGOPTIONS": "-c client_min_messages=warning"}
    return subprocess.run(call, check=True, stdout=subprocess.PIPE, text=True, env=quiet).stdout.strip()


@dataclass(frozen=True)
class Contents:
    rows: int
    digest: str


def contents(database: str) -> Contents:
    tables = "SELECT oid::regclass FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"
    hashed = "SELECT count(*), sum(hash_record_extended(whole, 0)::numeric) FROM {} whole"
    lines = sql(database, *map(hashed.format, sorted(sql(database, tables).split()))).split()
    return Contents(sum(int(line.split("|")[0]) for line in lines), " ".join(lines))


@dataclass(frozen=True)
class Workload:
    name: str
    tenant_table: str
    rows: int

    def copy(self) -> None:
        """Replaces the previous copy. The new copy is on disk, and none of its pages is in PostgreSQL's buffers."""
        create = f"CREATE DATABASE {COPY} TEMPLATE {self.name} STRATEGY file_copy"
        sql("postgres", f"DROP DATABASE IF EXISTS {COPY} WITH (FORCE)", create)


def load(name: str, tenant_table: str, files: list[str], variables: list[str], *then: str) -> Workload:
    if not sql("postgres", f"SELECT 1 FROM pg_database WHERE datname = '{name}'"):
        sql("postgres", f"CREATE DATABASE {name}")
        options = [f"--variable={pair}" for pair in variables] + [f"--file={WORKLOADS / file}" for file in files]
        sql(name, *then, options=tuple(options))
    return Workload(name, tenant_table, contents(name).rows)


@functools.cache
def saas(contacts: int, without_index: str = "") -> Workload:
    then = [f"DROP INDEX {without_index}"] if without_index else []
    name = f"bench_saas_{contacts}_{without_index}"
    return load(name, "workspaces", ["saas.sql", "baselines.sql"], [f"contacts={contacts}", "small=500"], *then)


@functools.cache
def projects(tasks: int, run: int) -> Workload:
    return load(f"bench_projects_{tasks}_{run}", "organizations", ["projects.sql"], [f"tasks={tasks}", f"run={run}"])
