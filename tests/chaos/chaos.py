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
import staff
from faults import NEVER_TOGETHER, Fault, Faults
from flaky_s3 import FlakyS3
from fleet import Fleet
from pika.exceptions import AMQPError
from product import QUEUES, Product
from saas import NEIGHBOURS, Saas
from servers import Postgres, RabbitMq, Session
from stage import Stage, stage, until, within
from takeover import Takeovers
from wire import Wire

T = TypeVar("T")

WORKERS = 3
MIN_FAULTS = 100
LONGEST_TAKEOVER = 5
STORM_SECONDS = 6
# Extra seconds for a slow machine to reach MIN_FAULTS, and for the last purges to complete.
OVERTIME = 90
TIMED_KILL = "worker killed in a calm, and timed"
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


def storm(faults: list[tuple[str, Fault]], chance: Random) -> list[str]:
    """Injects each fault at a random time within one storm. Returns the names of those that took effect."""

    def strike(fault: Fault, own_chance: Random) -> bool:
        time.sleep(own_chance.uniform(0, STORM_SECONDS))
        return fault(own_chance)

    strikes = [(kind, in_thread(partial(strike, fault, Random(chance.random())))) for kind, fault in faults]
    return [kind for kind, struck in strikes if struck.result()]


def is_calm(faults: Faults) -> bool:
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
    return (within(40, lambda: takeovers.all_went_on_at(lanes)) or time.time()) - killed_at


def run_storms(
    faults: Faults, chance: Random, seconds: float, takeovers: Takeovers
) -> tuple[Counter[str], list[float]]:
    """Returns how often each kind of fault took effect, and the seconds that each timed takeover needed."""
    large, small = list(faults.large().items()), list(faults.small().items())
    struck, times, started = Counter(dict.fromkeys([*dict(large + small), TIMED_KILL], 0)), [], time.monotonic()
    chance.shuffle(large)
    for number, large_fault in enumerate(itertools.cycle(large), 1):
        others = [fault for fault in small if {large_fault[0], fault[0]} != NEVER_TOGETHER]
        struck.update(storm([large_fault, *others, *chance.sample(others, 5)], chance))
        until("every worker to subscribe again", partial(is_calm, faults), 60)
        if (took := timed_kill(faults.fleet, takeovers)) is not None:
            times.append(took)
            struck[TIMED_KILL] += 1
        elapsed = time.monotonic() - started
        print(f"{elapsed:4.0f} s  storm {number}: {large_fault[0]}; {struck.total()} faults so far")
        is_enough = struck.total() >= MIN_FAULTS and all(struck.values())
        if elapsed > seconds + (0 if is_enough else OVERTIME):
            break
    return struck, times


def supervise(fleet: Fleet, stop: threading.Event) -> None:
    while not stop.wait(0.5):
        fleet.mend()


def check_failures(stage: Stage, session: Session, fleet: Fleet) -> None:
    failed = session.rows("SELECT state, failure ->> 'summary' FROM tenant_purge.jobs WHERE failure IS NOT NULL")
    blocked = [summary for state, summary in failed if state != "exhausted"]
    stage.check(not blocked, f"{len(failed) - len(blocked)} jobs ran out of attempts, and {len(blocked)} were blocked")
    for summary in set(blocked):
        print(f"        {summary}")
    stage.check(not fleet.died_serving, f"workers that exited by themselves: {', '.join(fleet.died_serving) or 'none'}")


def main(stage: Stage, seed: int, seconds: float) -> None:
    print(f"Seed {seed}")
    chance, rabbitmq, postgres = Random(seed), RabbitMq(stage), Postgres(stage)
    saas, session = Saas(postgres), Session(postgres, "app")
    to_postgres, to_rabbitmq, s3 = Wire(postgres.port), Wire(rabbitmq.port), FlakyS3()
    routes = {"AMQP_URL": rabbitmq.url(to_rabbitmq.port), "AWS_ENDPOINT_URL": s3.url, **saas.urls(to_postgres.port)}
    product = Product(stage, routes)
    product.lines("migrate")
    takeovers = Takeovers(postgres)
    rabbitmq.wait()
    fleet = Fleet(product, WORKERS)

    enough, done = threading.Event(), threading.Event()
    requests = in_thread(partial(staff.request, saas, product, Random(chance.random()), enough))
    writers = [in_thread(partial(neighbours.write, saas, key, Random(chance.random()), done)) for key in NEIGHBOURS]
    helpers = [in_thread(partial(staff.retry, saas, product, done)), in_thread(partial(supervise, fleet, done))]
    until("the first purges", lambda: len(saas.totals) > 3 or requests.done())
    faults = Faults(fleet, postgres, rabbitmq, to_postgres, to_rabbitmq, s3)
    struck, times = run_storms(faults, chance, seconds, takeovers)
    enough.set()
    requests.result(OVERTIME)
    within(OVERTIME, lambda: not session.rows(UNSETTLED))
    done.set()
    writes = sum(writer.result() for writer in writers)
    for helper in helpers:
        helper.result()

    print("", *(f"{count:6}  {kind}" for kind, count in struck.items()), "", sep="\n")
    is_enough = struck.total() >= MIN_FAULTS and all(struck.values())
    stage.check(is_enough, f"{struck.total()} faults struck; it takes {MIN_FAULTS}, and one of each kind")
    saas.check_purges(stage, product)
    check_failures(stage, session, fleet)
    stage.check(writes > 0, f"{writes} writes of neighbours were acknowledged, and count among their data")
    saas.check_only_neighbours_are_left(stage)
    longest = max(times, default=float("inf"))
    stage.check(
        longest <= LONGEST_TAKEOVER,
        f"work went on within {longest:.2f} s of each of {len(times)} timed kills; the limit is {LONGEST_TAKEOVER}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./dev chaos")
    parser.add_argument("seed", type=int, nargs="?", default=Random().randrange(10**6), help="chooses the faults")
    parser.add_argument("--seconds", type=float, default=170, help="how long new storms begin (default: 170)")
    arguments = parser.parse_args()
    with stage() as current:
        main(current, arguments.seed, arguments.seconds)
