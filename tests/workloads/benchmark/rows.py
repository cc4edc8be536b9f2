"""The cases that remove rows."""

import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from .databases import COPY, SERVER, WORKLOADS, Contents, Workload, contents, projects, saas, sql
from .product import Product, Purge
from .report import compare, p99, require, seconds, show

ONE_TRANSACTION = "CALL baseline.one_transaction(1)"
UNCHECKED = f"SET session_replication_role = replica; {ONE_TRANSACTION}"


def by_hand(workload: Workload, statement: str) -> tuple[float, Contents]:
    workload.copy()
    return seconds(lambda: sql(COPY, statement)), contents(COPY)


def fresh(workload: Workload) -> Product:
    workload.copy()
    return Product(workload.tenant_table)


def checked(purge: Purge, workload: Workload, expected: Contents) -> Purge:
    require(contents(COPY) == expected, "the purge leaves another database than the baseline")
    require(purge.removed == {"app": workload.rows - expected.rows}, f"the totals are {purge.removed}")
    return purge


def race(
    runs: int,
    workload: Workload,
    baseline: tuple[str, str],
    tenants: Sequence[str] = ("1",),
    set_up: Callable[[Workload], Product] = fresh,
) -> None:
    """Times the purge against a baseline, which is a label and an SQL statement, and prints the comparison."""
    theirs, ours = [], []
    for _ in range(runs):
        took, expected = by_hand(workload, baseline[1])
        theirs.append(took)
        ours.append(checked(set_up(workload).delete(tenants), workload, expected))
    compare(baseline[0], theirs, f"tenant-purge, {ours[0].removed['app']:,} rows", [purge.seconds for purge in ours])
    show("99th percentile of a batch's transaction", [p99(purge.batch_ms) for purge in ours], "ms")
    show("peak memory", [purge.peak_mib for purge in ours], "MiB")


def large(runs: int) -> None:
    """workspace 1 of saas.sql with 300,000 contacts"""
    race(runs, saas(300_000), ("one_transaction", ONE_TRANSACTION))


def plain(runs: int) -> None:
    """the large case, as a role that cannot skip triggers"""
    server = urlsplit(SERVER)
    sql("postgres", f"DROP DATABASE IF EXISTS {COPY} WITH (FORCE)", "DROP ROLE IF EXISTS plain")
    sql("postgres", f"CREATE ROLE plain LOGIN PASSWORD '{server.password}'")

    def set_up(workload: Workload) -> Product:
        workload.copy()
        sql(COPY, "GRANT SELECT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO plain")
        sql(COPY, "CREATE SCHEMA tenant_purge AUTHORIZATION plain")
        return Product(workload.tenant_table, f"postgres://plain:{server.password}@127.0.0.1:{server.port}/{COPY}")

    race(runs, saas(300_000), ("one_transaction", ONE_TRANSACTION), set_up=set_up)


def unindexed(runs: int) -> None:
    """30,000 contacts, without the index on deals.contact_id"""
    race(runs, saas(30_000, "deals_contact_id_idx"), ("one_transaction", ONE_TRANSACTION))


def one_organization(runs: int, workload: Workload) -> None:
    tenant = sql("postgres", "SELECT md5('organization 1')::uuid")
    race(runs, workload, ("one cascading DELETE", f"DELETE FROM organizations WHERE id = '{tenant}'"), [tenant])


def cascade(runs: int) -> None:
    """one of the 20 organizations of projects.sql, with 100,000 tasks that it wrote 50 at a time"""
    one_organization(runs, projects(100_000, run=50))


def small_cascade(runs: int) -> None:
    """the cascade case, at a quarter of the size"""
    one_organization(runs, projects(25_000, run=50))


def scattered(runs: int) -> None:
    """the small cascade case, with each row on a page of its own"""
    one_organization(runs, projects(25_000, run=1))


def trials(runs: int) -> None:
    """the 500 trial workspaces of the large case, in one command"""
    loop = "DO $$ BEGIN FOR id IN 1001..1500 LOOP CALL baseline.one_transaction(id); COMMIT; END LOOP; END $$"
    race(runs, saas(300_000), ("a loop of one_transaction", loop), [str(key) for key in range(1001, 1501)])


def workers(runs: int) -> None:
    """the large case, requested from workers that each run one lane at a time"""
    workload = saas(300_000)
    _, expected = by_hand(workload, UNCHECKED)
    times: dict[int, list[float]] = {1: [], 2: []}
    for count in [1, 2] * runs:
        product = fresh(workload)
        # Without this limit, a single worker would still verify on two connections.
        product.limit_lanes(count)
        with product.serving(count, one_lane_each=True):
            purge = product.request("1")
        times[count].append(checked(purge, workload, expected).seconds)
    compare("one worker", times[1], "two workers", times[2])


def interfaces(runs: int) -> None:
    """the large workspace and a trial, requested from a running worker"""
    workload = saas(300_000)
    for tenant in ("1", "1001"):
        _, expected = by_hand(workload, UNCHECKED.replace("(1)", f"({tenant})"))
        times: dict[str, list[float]] = {"request": [], "the API": []}
        for way in [*times] * runs:
            product = fresh(workload)
            with product.serving(1, one_lane_each=False) as api:
                purge = product.request(tenant) if way == "request" else product.post(api, tenant)
            times[way].append(checked(purge, workload, expected).seconds)
        for way, taken in times.items():
            show(f"workspace {tenant}, by {way}", taken, "s")


def alone(runs: int, workload: Workload, tenant: str) -> tuple[float, list[Purge]]:
    """Purges the tenant `runs` times. Also returns the seconds of one transaction that checks no foreign keys."""
    floor, expected = by_hand(workload, UNCHECKED.replace("(1)", f"({tenant})"))
    return floor, [checked(fresh(workload).delete([tenant]), workload, expected) for _ in range(runs)]


def neighbours(runs: int) -> None:
    """one trial workspace, among neighbours of two sizes"""
    for contacts in (30_000, 300_000):
        _, purges = alone(runs, saas(contacts), "1001")
        show(f"beside {contacts:,} contacts", [purge.seconds for purge in purges], "s")


def scale(runs: int) -> None:
    """workspace 1 at three sizes; the last needs 25 GB of disk"""
    for contacts in (30_000, 300_000, 3_000_000):
        floor, purges = alone(runs, saas(contacts), "1")
        show(f"{purges[0].removed['app']:,} rows", [purge.seconds for purge in purges], "s")
        show("  one transaction that checks nothing", [floor], "s")
        show("  peak memory", [purge.peak_mib for purge in purges], "MiB")
        show("  99th percentile of a batch's transaction", [p99(purge.batch_ms) for purge in purges], "ms")


def neighbour_p99(action: Callable[[], object]) -> float:
    """The 99th percentile, in ms, of the requests that were due during `action`, including their wait to start."""
    with tempfile.TemporaryDirectory() as folder:
        script = WORKLOADS / "neighbour.pgbench"
        call = ["pgbench", "-n", "-M", "prepared", "-c", "4", "-R", "500", "-T", "600", "-l", "-f", str(script)]
        with subprocess.Popen([*call, f"{SERVER}/{COPY}"], cwd=folder, stdout=subprocess.DEVNULL) as pgbench:
            time.sleep(3)
            started = time.time()
            action()
            ended = time.time()
            time.sleep(1)
            # SIGALRM is how pgbench itself ends a timed run, so it then writes out its log.
            pgbench.send_signal(signal.SIGALRM)
        lines = [line.split() for log in Path(folder).iterdir() for line in log.read_text().splitlines()]
    requests = [(int(line[4]) + (int(line[5]) - int(line[2])) / 1e6, int(line[2]) / 1000) for line in lines]
    return p99([ms for due, ms in requests if started <= due <= ended])


def latency(runs: int) -> None:
    """the 99th percentile of a neighbour's 500 requests a second, in the large case"""
    workload = saas(300_000)
    _, expected = by_hand(workload, UNCHECKED)
    idle, ours, in_one_lane, theirs = [], [], [], []

    def during_a_purge(lanes: int) -> float:
        product, purges = fresh(workload), []
        product.limit_lanes(lanes)
        ms = neighbour_p99(lambda: purges.append(product.delete(["1"])))
        checked(purges[0], workload, expected)
        return ms

    for _ in range(runs):
        ours.append(during_a_purge(lanes=2))
        in_one_lane.append(during_a_purge(lanes=1))
        workload.copy()
        idle.append(neighbour_p99(lambda: time.sleep(5)))
        workload.copy()
        theirs.append(neighbour_p99(lambda: sql(COPY, ONE_TRANSACTION)))
    show("idle", idle, "ms")
    show("during tenant-purge", ours, "ms")
    show("  with one lane", in_one_lane, "ms")
    show("during one_transaction", theirs, "ms")
