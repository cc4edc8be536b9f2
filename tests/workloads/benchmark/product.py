"""Runs tenant-purge on the current copy of a workload, with the configuration that `init` writes."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from .databases import COPY, SERVER, WORKLOADS
from .report import require


@dataclass
class Purge:
    seconds: float
    removed: dict[str, int]
    peak_mib: float = 0
    batch_ms: Sequence[float] = ()


def totals(statuses: str) -> dict[str, int]:
    """Sums what each participant removed, from the purges' JSON statuses. Exits unless all of them completed."""
    removed: dict[str, int] = {}
    for status in map(json.loads, statuses.splitlines()):
        require(status["state"] == "completed", f"a purge ended as {status}")
        for participant, counts in status["removed"].items():
            removed[participant] = removed.get(participant, 0) + sum(counts.values())
    return removed


class Product:
    def __init__(self, tenant_table: str, url: str = f"{SERVER}/{COPY}", participants: str = "") -> None:
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        self.env = os.environ | {"DATABASE_URL": url, "RUST_LOG": "tenant_purge::participants::postgres=debug"}
        self.run("init", "--tenant-table", tenant_table, "--keep-unrelated")
        config = self.folder / "purge.toml"
        others = f"[limits]\npurges_per_hour = 1000\n{participants}\n[[participants]]"
        config.write_text(config.read_text().replace("[[participants]]", others))

    def limit_lanes(self, lanes: int) -> None:
        config = self.folder / "purge.toml"
        config.write_text(config.read_text().replace("[limits]", f"[limits]\nlanes = {lanes}"))

    def run(self, *arguments: str) -> str:
        call = ["tenant-purge", "--json", *arguments]
        done = subprocess.run(call, cwd=self.folder, env=self.env, capture_output=True, text=True, check=False)
        require(done.returncode == 0, done.stdout + done.stderr)
        return done.stdout

    def delete(self, tenants: Sequence[str]) -> Purge:
        """Times the whole `delete` command from start to exit, which includes installing the schema."""
        call = ["tenant-purge", "--json", "delete", *tenants, "--reason", "a benchmark", "--yes"]
        output, log = self.folder / "output", self.folder / "log"
        with output.open("w") as stdout, log.open("w") as stderr:
            started = time.perf_counter()
            process = subprocess.Popen(call, cwd=self.folder, env=self.env, stdout=stdout, stderr=stderr)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
        require(process.returncode == 0, output.read_text() + log.read_text())
        batches = [float(ms) for ms in re.findall(r"batch rows=\d+ ms=(\d+)", log.read_text())]
        return Purge(seconds, totals(output.read_text()), usage.ru_maxrss / 1024, batches)

    @contextlib.contextmanager
    def serving(self, workers: int, one_lane_each: bool) -> Iterator[str]:
        """Runs this many workers, and yields the address of one worker's API."""
        if one_lane_each:
            queues = (WORKLOADS.parent.parent / "queues.toml").read_text()
            (self.folder / "queues.toml").write_text(re.sub(r"concurrency = \d+", "concurrency = 1", queues))
        self.run("migrate")
        call = ["tenant-purge", "--json", "serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
        with contextlib.ExitStack() as stack:
            for _ in range(workers):
                worker = subprocess.Popen(
                    call, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                )
                stack.enter_context(worker)
                stack.callback(worker.terminate)
                serving = worker.stdout.readline() if worker.stdout else b""
                require(bool(serving), "a worker did not start")
            yield json.loads(serving)["api"]

    def request(self, tenant: str) -> Purge:
        self.run("request", tenant, "--after", "0s", "--reason", "a benchmark", "--yes")
        return self.watch(tenant)

    def post(self, api: str, tenant: str) -> Purge:
        made = self.run("token", "create", "bench", "--scope", "request,operate", "--reason", "a benchmark")
        call = ["curl", "-sSf", "--noproxy", "*", "--oauth2-bearer", json.loads(made)["token"], "--json"]
        body = json.dumps({"reason": "a benchmark", "after": "0s"})
        subprocess.run([*call, body, f"{api}/v1/tenants/{tenant}/purge"], check=True, stdout=subprocess.DEVNULL)
        return self.watch(tenant)

    def watch(self, tenant: str) -> Purge:
        """Waits for the purge, and times it from the request to its completion by the database's clock."""
        last = self.run("status", tenant, "--watch").splitlines()[-1]
        requested, finished = (datetime.fromisoformat(json.loads(last)[at]) for at in ("requested_at", "finished_at"))
        return Purge((finished - requested).total_seconds(), totals(last))
