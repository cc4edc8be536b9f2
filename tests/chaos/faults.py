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
from pika.exceptions import AMQPError
from product import QUEUES
from servers import Postgres, RabbitMq
from stage import within
from wire import Trap, Wire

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
    to_postgres: Wire
    to_rabbitmq: Wire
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
            "connections to PostgreSQL cut": lambda _: self.to_postgres.cut(),
            "connections to RabbitMQ cut": lambda _: self.to_rabbitmq.cut(),
            "batch's COMMIT cut, and lost": partial(self.cut_commit, True, False),
            "batch's COMMIT cut, and its answer lost": partial(self.cut_commit, True, True),
            "other COMMIT cut, and lost": partial(self.cut_commit, False, False),
            "other COMMIT cut, and its answer lost": partial(self.cut_commit, False, True),
            "S3 answers with errors": self.s3_errors,
            "S3 deletes, and its answer is lost": lambda _: self.outage("files", ("POST", "DELETE"), None, 0.2),
            "ledger cannot be written": self.ledger_errors,
        }

    def restart_postgres(self, how: signal.Signals, chance: Random) -> bool:
        self.postgres.process.end(how)
        time.sleep(chance.uniform(0, 2))
        self.postgres.start()
        return True

    def restart_rabbitmq(self, how: signal.Signals, _: Random) -> bool:
        self.rabbitmq.process.end(how)
        self.rabbitmq.start()
        self.rabbitmq.wait()
        return True

    def alarm(self, chance: Random) -> bool:
        def alarms() -> int:
            return self.rabbitmq.process.log.read_text().count("memory resource limit alarm set")

        before = alarms()
        self.rabbitmq.control("set_vm_memory_high_watermark", "absolute", "1MB")
        # The alarm may end before or after the ten seconds for which a worker waits for a publisher confirm.
        time.sleep(chance.uniform(5, 11))
        self.rabbitmq.control("set_vm_memory_high_watermark", "0.6")
        return alarms() > before

    def kill(self, chance: Random) -> bool:
        serving = self.fleet.serving()
        return bool(serving) and self.fleet.kill(chance.choice(serving))

    def freeze(self, chance: Random) -> bool:
        # The freeze often outlasts the lease, so that the worker wakes to find that others have taken its lanes.
        serving = self.fleet.serving()
        return bool(serving) and self.fleet.freeze(chance.choice(serving), chance.uniform(1, 6))

    def empty_queue(self, chance: Random) -> bool:
        with contextlib.suppress(AMQPError), self.rabbitmq.channel() as channel:
            return within(WAIT_SECONDS, lambda: bool(channel.queue_purge(chance.choice(QUEUES)).method.message_count))
        return False

    def delete_queue(self, chance: Random) -> bool:
        """Unlike emptying a queue, deleting it also loses the messages that workers have not acknowledged yet."""
        with contextlib.suppress(AMQPError), self.rabbitmq.channel() as channel:
            channel.queue_delete(chance.choice(QUEUES))
            return True
        return False

    def cut_commit(self, of_batch: bool, lets_it_land: bool, _: Random) -> bool:
        return self.to_postgres.cut_at_commit(Trap(of_batch, lets_it_land), WAIT_SECONDS)

    def s3_errors(self, chance: Random) -> bool:
        return self.outage("files", ("GET", "POST", "DELETE"), chance.choice([500, 503]), chance.uniform(0.5, 5))

    def ledger_errors(self, chance: Random) -> bool:
        return self.outage("ledger", ("PUT",), chance.choice([500, 503]), chance.uniform(0.5, 5))

    def outage(self, bucket: str, methods: tuple[str, ...], status: int | None, seconds: float) -> bool:
        return self.s3.suffer(Outage(bucket, methods, status), WAIT_SECONDS, seconds)
