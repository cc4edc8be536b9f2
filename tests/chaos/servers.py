"""PostgreSQL and RabbitMQ servers that a trial can stop, and restart with the same data."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pika
import psycopg
from harness import Harness, free_port, until
from pika.adapters.blocking_connection import BlockingChannel
from psycopg.rows import TupleRow

SCRIPTS = Path(__file__).resolve().parent.parent / "servers"
PASSWORD = os.environ["SERVER_PASSWORD"]


class Postgres:
    def __init__(self, harness: Harness, name: str = "postgres", path: str = os.environ["PATH"]) -> None:
        self.harness, self.name, self.path, self.port = harness, name, path, free_port()
        self.start()

    def start(self) -> None:
        command = [str(SCRIPTS / "postgres"), str(self.harness.folder / self.name), str(self.port)]
        self.process = self.harness.start(self.name, command, {"PATH": self.path}, signal.SIGQUIT)
        until(self.name, lambda: self.process.has_logged("ready to accept connections"))

    def url(self, database: str, port: int | None = None) -> str:
        return f"postgres://postgres:{PASSWORD}@127.0.0.1:{port or self.port}/{database}"

    def connect(self, database: str) -> psycopg.Connection[TupleRow]:
        return psycopg.connect(self.url(database), autocommit=True)


class Session:
    """A connection that repeats each statement until the server acknowledges it. Statements must be idempotent."""

    def __init__(self, server: Postgres, database: str) -> None:
        self.server, self.database = server, database
        self.connection: psycopg.Connection[TupleRow] | None = None

    def rows(self, sql: str, *values: object) -> list[TupleRow]:
        def attempt() -> psycopg.Cursor[TupleRow] | None:
            with contextlib.suppress(psycopg.OperationalError):
                if self.connection is None or self.connection.closed:
                    self.connection = self.server.connect(self.database)
                return self.connection.execute(sql.encode(), values or None)
            return None

        cursor = until(f"an answer to {sql}", attempt)
        return cursor.fetchall() if cursor.description else []

    def value(self, sql: str, *values: object) -> Any:
        return self.rows(sql, *values)[0][0]


class RabbitMq:
    def __init__(
        self, harness: Harness, name: str = "rabbitmq", settings: Sequence[str] = (), path: str = os.environ["PATH"]
    ) -> None:
        self.harness, self.name, self.settings, self.path = harness, name, settings, path
        self.node, self.port, self.cluster_port = f"{name}@localhost", free_port(), free_port()
        self.start()

    def start(self) -> None:
        places = [SCRIPTS / "rabbitmq", self.name, self.harness.folder / self.name, self.port, self.cluster_port]
        self.process = self.harness.start(self.name, [*map(str, places), *self.settings], {"PATH": self.path})

    def wait(self) -> None:
        until(self.name, lambda: self.process.has_logged("Server startup complete"))

    def url(self, port: int | None = None) -> str:
        return f"amqp://purge:{PASSWORD}@127.0.0.1:{port or self.port}/%2f"

    @contextlib.contextmanager
    def channel(self) -> Iterator[BlockingChannel]:
        with pika.BlockingConnection(pika.URLParameters(self.url())) as connection:
            yield connection.channel()

    def control(self, *arguments: str) -> str:
        home = self.harness.folder / self.name
        env = {**os.environ, "HOME": str(home), "PATH": self.path, "RABBITMQ_CONF_ENV_FILE": str(home / "none")}
        command = ["rabbitmqctl", "--quiet", "--node", self.node, *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=90, check=False)
        if done.returncode:
            raise RuntimeError(f"{command} failed: {done.stderr}")
        return done.stdout

    def table(self, *arguments: str) -> list[dict[str, Any]]:
        return list(json.loads(self.control(*arguments, "--formatter", "json")))
