"""The application: its tenants, and what must be left once some of them are purged."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from harness import Harness
from objects import Objects
from product import Product
from servers import Postgres, Session

TABLES = {"app": ["workspaces", "contacts", "notes", "visits", "users", "memberships", "uploads"], "crm": ["events"]}
# These keys begin with the keys of purged tenants (1, 2 and 3), to catch a prefix that matches too much.
NEIGHBOURS = [10, 20, 30]
# How many row ids each tenant has. Those of tenant N start at N * IDS.
IDS = 1_000_000

Key = TypeVar("Key")
# Maps a table and a row id to the whole row as text.
Rows = dict[tuple[str, int], str]


class Saas:
    def __init__(self, postgres: Postgres) -> None:
        self.postgres, self.objects = postgres, Objects()
        self.sessions = {name: Session(postgres, name) for name in TABLES}
        self.totals: dict[int, dict[str, dict[str, int]]] = {}
        for name, session in self.sessions.items():
            Session(postgres, "postgres").rows(f"CREATE DATABASE {name}")
            session.rows(Path(__file__).with_name(f"{name}.sql").read_text())
        self.objects.put("named/shared", "named by every tenant")
        for neighbour in NEIGHBOURS:
            self.populate(neighbour, 1000, 10)
        self.neighbours_rows, self.neighbours_versions = self.rows(), self.objects.versions()

    def urls(self, port: int | None = None) -> dict[str, str]:
        return {"DATABASE_URL": self.postgres.url("app", port), "CRM_DATABASE_URL": self.postgres.url("crm", port)}

    def populate(self, tenant: int, size: int, versions: int) -> None:
        for session in self.sessions.values():
            session.rows("CALL populate(%s::bigint, %s::integer)", tenant, size)
        self.objects.populate(tenant, versions)

    def add_tenant_to_purge(self, tenant: int, size: int, versions: int) -> None:
        self.populate(tenant, size, versions)
        self.totals[tenant] = self.count(tenant)

    def count(self, tenant: int) -> dict[str, dict[str, int]]:
        """Counts the tenant's rows by their id range, so that the count does not depend on the purge's rules."""

        def rows(database: str, table: str) -> int:
            ids = (tenant, tenant + 1) if table == "workspaces" else (tenant * IDS, (tenant + 1) * IDS)
            return int(self.sessions[database].value(f"SELECT count(*) FROM {table} WHERE id >= %s AND id < %s", *ids))

        return {database: {table: rows(database, table) for table in tables} for database, tables in TABLES.items()}

    def rows(self) -> Rows:
        return {
            (table, key): text
            for database, tables in TABLES.items()
            for table in tables
            for key, text in self.sessions[database].rows(f"SELECT id, whole::text FROM {table} whole")
        }

    def check_purges(self, harness: Harness, product: Product) -> None:
        statuses = {tenant: product.lines("status", str(tenant))[0] for tenant in self.totals}
        entries = self.objects.ledger()
        kinds = Counter((entry["tenant"], entry["kind"]) for entry in entries)
        recorded = {entry["tenant"]: entry["removed"] for entry in entries if entry["kind"] == "completed"}
        rows = sum(sum(tables.values()) for totals in self.totals.values() for tables in totals.values())

        def is_exact(tenant: int) -> bool:
            return all(statuses[tenant]["removed"].get(name) == self.totals[tenant][name] for name in TABLES)

        def is_recorded(tenant: int) -> bool:
            is_once = kinds[str(tenant), "intent"] == kinds[str(tenant), "completed"] == 1
            return is_once and all(recorded[str(tenant)].get(name) == self.totals[tenant][name] for name in TABLES)

        for claim, passed in {
            "purges completed": [tenant for tenant in statuses if statuses[tenant]["state"] == "completed"],
            f"have exact PostgreSQL totals, of {rows} rows in all": list(filter(is_exact, statuses)),
            "have one intent and one completion in the ledger, with those totals": list(filter(is_recorded, statuses)),
        }.items():
            harness.check(0 < len(passed) == len(statuses), f"{len(passed)} of {len(statuses)} {claim}")
            for tenant in sorted(statuses.keys() - passed)[:3]:
                print(f"        the tenant had {self.totals[tenant]}: {statuses[tenant]}")

    def check_only_neighbours_are_left(self, harness: Harness) -> None:
        compare(harness, "rows", self.neighbours_rows, self.rows())
        compare(harness, "object versions", self.neighbours_versions, self.objects.versions())


def compare(harness: Harness, what: str, expected: Mapping[Key, str | None], found: Mapping[Key, str | None]) -> None:
    lost, extra = list(expected.items() - found.items()), list(found.keys() - expected.keys())
    harness.check(not lost, f"{len(lost)} of the neighbours' {len(expected)} {what} are lost or changed")
    harness.check(not extra, f"{len(extra)} other {what} are left")
    for example in [*lost[:3], *extra[:3]]:
        print(f"        {example}")
