"""Purges many tenants while workers and servers fail and neighbours write. Run it with `./dev chaos`.

Faults are injected in storms, in which they overlap. Between storms, the trial kills a busy worker and measures how
long the others need to take over its lanes. Kills during a storm are not timed, because a server may be down.
"""

import argparse
import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from random import Random
from typing import TypeVar

import neighbours
import operators
from faults import NEVER_TOGETHER, Fault, Faults
from flaky_s3 import FlakyS3
from fleet import Fleet
from harness import Harness, trial, until, within
from pika.exceptions import AMQPError
from product import QUEUES, Product
from saas import NEIGHBOURS, Saas
from servers import Postgres, RabbitMq, Session
from takeover import Takeovers
from tcp_proxy import TcpProxy

T = TypeVar("T")

WORKERS = 3
MIN_FAULTS = 100
LONGEST_TAKEOVER = 5
STORM_SECONDS = 6
# Extra seconds for a slow machine to reach MIN_FAULTS, and for the last purges to complete.
OVERTIME = 90
TIMED_KILL = "worker killed between storms, and timed"
UNSETTLED = "SELECT 1 FROM tenant_purge.requests WHERE state <> 'completed' UNION SELECT 1 FROM tenant_purge.owed"


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a daemon thread, which, unlike an executor's thread, does not delay the exit after an error."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def storm(faults: list[tuple[str, Fault]], rng: Random) -> list[str]:
    """Injects each fault at a random time within one storm. Returns the names of those that took effect."""

    def inject(fault: Fault, own_rng: Random) -> bool:
        time.sleep(own_rng.uniform(0, STORM_SECONDS))
        return fault(own_rng)

    injections = [(kind, in_thread(partial(inject, fault, Random(rng.random())))) for kind, fault in faults]
    return [kind for kind, took_effect in injections if took_effect.result()]


def all_workers_consume(faults: Faults) -> bool:
    """Whether every worker is consuming from every queue again."""
    with contextlib.suppress(AMQPError), faults.rabbitmq.channel() as channel:
        return all(channel.queue_declare(queue, passive=True).method.consumer_count == WORKERS for queue in QUEUES)
    return False


def timed_kill(fleet: Fleet, takeovers: Takeovers) -> float | None:
    """Kills a busy worker, and returns the seconds until all its lanes were taken over, or None if it held no lane."""
    busy = within(5, lambda: takeovers.busy_workers().intersection(fleet.serving()))
    killed_at = time.time()
    if not busy or not fleet.kill(victim := min(busy)):
        return None
    # Statements that the worker had sent before it died may still commit.
    time.sleep(0.2)
    if not (lanes := takeovers.lanes_of(victim)):
        return None
    return (within(40, lambda: takeovers.all_resumed_at(lanes)) or time.time()) - killed_at


def is_enough(injected: Counter[str]) -> bool:
    """Whether at least MIN_FAULTS faults have taken effect, including one of each kind."""
    return injected.total() >= MIN_FAULTS and all(injected.values())


def run_storms(faults: Faults, rng: Random, seconds: float, takeovers: Takeovers) -> tuple[Counter[str], list[float]]:
    """Returns how often each kind of fault took effect, and the seconds that each timed takeover needed."""
    large, small = list(faults.large().items()), list(faults.small().items())
    injected = Counter(dict.fromkeys([*dict(large + small), TIMED_KILL], 0))
    times: list[float] = []
    started = time.monotonic()
    rng.shuffle(large)
    for number, large_fault in enumerate(itertools.cycle(large), 1):
        others = [fault for fault in small if {large_fault[0], fault[0]} != NEVER_TOGETHER]
        injected.update(storm([large_fault, *others, *rng.sample(others, 5)], rng))
        until("every worker to subscribe again", partial(all_workers_consume, faults), 60)
        if (took := timed_kill(faults.fleet, takeovers)) is not None:
            times.append(took)
            injected[TIMED_KILL] += 1
        elapsed = time.monotonic() - started
        print(f"{elapsed:4.0f} s  storm {number}: {large_fault[0]}; {injected.total()} faults so far")
        if elapsed > seconds + (0 if is_enough(injected) else OVERTIME):
            break
    return injected, times


def supervise(fleet: Fleet, stop: threading.Event) -> None:
    while not stop.wait(0.5):
        fleet.replace_exited()


def check_failures(harness: Harness, session: Session, fleet: Fleet) -> None:
    failed = session.rows("SELECT state, failure ->> 'summary' FROM tenant_purge.jobs WHERE failure IS NOT NULL")
    blocked = [summary for state, summary in failed if state != "exhausted"]
    harness.check(
        not blocked, f"{len(failed) - len(blocked)} jobs ran out of attempts, and {len(blocked)} were blocked"
    )
    for summary in set(blocked):
        print(f"        {summary}")
    harness.check(
        not fleet.died_serving, f"workers that exited by themselves: {', '.join(fleet.died_serving) or 'none'}"
    )


def main(harness: Harness, seed: int, seconds: float) -> None:
    print(f"Seed {seed}")
    rng = Random(seed)
    rabbitmq, postgres = RabbitMq(harness), Postgres(harness)
    saas, session = Saas(postgres), Session(postgres, "app")
    to_postgres, to_rabbitmq, s3 = TcpProxy(postgres.port), TcpProxy(rabbitmq.port), FlakyS3()
    routes = {"AMQP_URL": rabbitmq.url(to_rabbitmq.port), "AWS_ENDPOINT_URL": s3.url, **saas.urls(to_postgres.port)}
    product = Product(harness, routes)
    product.lines("migrate")
    takeovers = Takeovers(postgres)
    rabbitmq.wait()
    fleet = Fleet(product, WORKERS)

    stop_requesting, done = threading.Event(), threading.Event()
    requests = in_thread(partial(operators.request, saas, product, Random(rng.random()), stop_requesting))
    writers = [in_thread(partial(neighbours.write, saas, key, Random(rng.random()), done)) for key in NEIGHBOURS]
    retries = in_thread(partial(operators.retry, saas, product, done))
    supervisor = in_thread(partial(supervise, fleet, done))
    until("the first purges", lambda: len(saas.totals) > 3 or requests.done())
    faults = Faults(fleet, postgres, rabbitmq, to_postgres, to_rabbitmq, s3)
    injected, times = run_storms(faults, rng, seconds, takeovers)
    stop_requesting.set()
    requests.result(OVERTIME)
    within(OVERTIME, lambda: not session.rows(UNSETTLED))
    done.set()
    writes = sum(writer.result() for writer in writers)
    retries.result()
    supervisor.result()

    print("", *(f"{count:6}  {kind}" for kind, count in injected.items()), "", sep="\n")
    harness.check(
        is_enough(injected),
        f"{injected.total()} faults took effect; the trial needs {MIN_FAULTS}, and one of each kind",
    )
    saas.check_purges(harness, product)
    check_failures(harness, session, fleet)
    harness.check(writes > 0, f"{writes} writes by neighbours were acknowledged, and must still be there")
    saas.check_only_neighbours_are_left(harness)
    longest = max(times, default=float("inf"))
    harness.check(
        longest <= LONGEST_TAKEOVER,
        f"work resumed within {longest:.2f} s of each of {len(times)} timed kills; the limit is {LONGEST_TAKEOVER}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./dev chaos")
    parser.add_argument("seed", type=int, nargs="?", default=Random().randrange(10**6), help="chooses the faults")
    parser.add_argument("--seconds", type=float, default=170, help="start storms for this long (default: 170)")
    arguments = parser.parse_args()
    with trial() as current:
        main(current, arguments.seed, arguments.seconds)
