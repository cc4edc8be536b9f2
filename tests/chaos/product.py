"""The binary under test, with its configuration."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from harness import Harness, Process

DEPLOYMENT = "chaos"
QUEUES = [f"{DEPLOYMENT}.{name}" for name in ("verifier", "participant.app", "participant.crm", "participant.files")]


class Product:
    def __init__(self, harness: Harness, env: dict[str, str]) -> None:
        self.harness = harness
        self.env = {**env, "TENANT_PURGE_LISTEN": "127.0.0.1:0", "TENANT_PURGE_METRICS": "127.0.0.1:0"}
        # Run a copy, so that a rebuild during the trial does not change the binary that new workers start from.
        binary = os.environ["TENANT_PURGE"]
        self.binary = shutil.copy(shutil.which(binary) or binary, harness.folder)
        shutil.copy(Path(__file__).with_name("purge.toml"), harness.folder)

    def run(self, *arguments: str, **env: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.binary, "--json", *arguments],
            cwd=self.harness.folder,
            env={**os.environ, **self.env, **env},
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    def lines(self, *arguments: str) -> list[dict[str, Any]]:
        done = self.run(*arguments)
        if done.returncode:
            raise RuntimeError(f"{arguments} failed: {done.stderr}")
        return [json.loads(line) for line in done.stdout.splitlines()]

    def request(self, tenant: int) -> bool:
        return self.run("request", str(tenant), "--after", "0s", "--yes", "--reason", "a test").returncode == 0

    def serve(self, name: str) -> Process:
        """Starts a worker, whose `name` appears as `application_name` in PostgreSQL."""
        return self.harness.start(name, [self.binary, "serve"], {**self.env, "PGAPPNAME": name})
