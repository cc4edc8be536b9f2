"""The faults that the chaos trial injects. Each ends by itself, and returns whether it took effect."""

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from flaky_s3 import FlakyS3, Outage
from fleet import Fleet
from harness import within
from pika.exceptions import AMQPError
from product import QUEUES
from servers import Postgres, RabbitMq
from tcp_proxy import CommitCut, TcpProxy

Fault = Callable[[Random], bool]

# How many seconds a fault waits for a message, a COMMIT or an S3 request that it can affect.
WAIT_SECONDS = 4
# These two faults must not be in the same storm. If RabbitMQ 4.2 is killed just after a queue is declared, it can
# restart with no leader for that queue, and then answers no request about it until a person deletes the queue.
NEVER_TOGETHER = {"RabbitMQ killed and restarted", "queue deleted"}


@dataclass
class Faults:
    fleet: Fleet
    postgres: Postgres
    rabbitmq: RabbitMq
    to_postgres: TcpProxy
    to_rabbitmq: TcpProxy
    s3: FlakyS3

    def large(self) -> dict[str, Fault]:
        """The faults that disable a whole server. Each storm has one of them."""
        return {
            "PostgreSQL crashed and restarted": partial(self.restart_postgres, signal.SIGQUIT),
            "PostgreSQL stopped and restarted": partial(self.restart_postgres, signal.SIGINT),
            "RabbitMQ killed and restarted": partial(self.restart_rabbitmq, signal.SIGKILL),
            "RabbitMQ stopped and restarted": partial(self.restart_rabbitmq, signal.SIGTERM),
            "RabbitMQ's memory alarm": self.alarm,
        }

    def small(self) -> dict[str, Fault]:
        return {
            "worker killed": self.kill,
            "worker frozen": self.freeze,
            "queue emptied": self.empty_queue,
            "queue deleted": self.delete_queue,
            "connections to PostgreSQL cut": lambda _: self.to_postgres.cut_all(),
            "connections to RabbitMQ cut": lambda _: self.to_rabbitmq.cut_all(),
            "batch's COMMIT cut, and lost": partial(self.cut_commit, of_batch=True, commits=False),
            "batch's COMMIT cut, and its answer lost": partial(self.cut_commit, of_batch=True, commits=True),
            "other COMMIT cut, and lost": partial(self.cut_commit, of_batch=False, commits=False),
            "other COMMIT cut, and its answer lost": partial(self.cut_commit, of_batch=False, commits=True),
            "S3 answers with errors": self.s3_errors,
            "S3 deletes, and its answer is lost": lambda _: self.outage("files", ("POST", "DELETE"), None, 0.2),
            "ledger cannot be written": self.ledger_errors,
        }

    def restart_postgres(self, how: signal.Signals, rng: Random) -> bool:
        self.postgres.process.end(how)
        time.sleep(rng.uniform(0, 2))
        self.postgres.start()
        return True

    def restart_rabbitmq(self, how: signal.Signals, _: Random) -> bool:
        self.rabbitmq.process.end(how)
        self.rabbitmq.start()
        self.rabbitmq.wait()
        return True

    def alarm(self, rng: Random) -> bool:
        def alarms() -> int:
            return self.rabbitmq.process.log.read_text().count("memory resource limit alarm set")

        before = alarms()
        self.rabbitmq.control("set_vm_memory_high_watermark", "absolute", "1MB")
        # The alarm may end before or after the ten seconds for which a worker waits for a publisher confirm.
        time.sleep(rng.uniform(5, 11))
        self.rabbitmq.control("set_vm_memory_high_watermark", "0.6")
        return alarms() > before

    def kill(self, rng: Random) -> bool:
        serving = self.fleet.serving()
        return bool(serving) and self.fleet.kill(rng.choice(serving))

    def freeze(self, rng: Random) -> bool:
        # The freeze often outlasts the lease, so that the worker wakes to find that others have taken its lanes.
        serving = self.fleet.serving()
        return bool(serving) and self.fleet.freeze(rng.choice(serving), rng.uniform(1, 6))

    def empty_queue(self, rng: Random) -> bool:
        with contextlib.suppress(AMQPError), self.rabbitmq.channel() as channel:
            return within(WAIT_SECONDS, lambda: bool(channel.queue_purge(rng.choice(QUEUES)).method.message_count))
        return False

    def delete_queue(self, rng: Random) -> bool:
        """Unlike emptying a queue, deleting it also loses the messages that workers have not acknowledged yet."""
        with contextlib.suppress(AMQPError), self.rabbitmq.channel() as channel:
            channel.queue_delete(rng.choice(QUEUES))
            return True
        return False

    def cut_commit(self, _: Random, *, of_batch: bool, commits: bool) -> bool:
        return self.to_postgres.cut_at_commit(CommitCut(for_batch=of_batch, forwards_commit=commits), WAIT_SECONDS)

    def s3_errors(self, rng: Random) -> bool:
        return self.outage("files", ("GET", "POST", "DELETE"), rng.choice([500, 503]), rng.uniform(0.5, 5))

    def ledger_errors(self, rng: Random) -> bool:
        return self.outage("ledger", ("PUT",), rng.choice([500, 503]), rng.uniform(0.5, 5))

    def outage(self, bucket: str, methods: tuple[str, ...], status: int | None, seconds: float) -> bool:
        return self.s3.apply_outage(Outage(bucket, methods, status), WAIT_SECONDS, seconds)
