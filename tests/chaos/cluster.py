"""Checks that a purge completes when one of three RabbitMQ nodes is lost. Run it with `./dev cluster`."""

import argparse
import signal
import time

from harness import Harness, trial, until, within
from product import QUEUES, Product
from saas import Saas
from servers import Postgres, RabbitMq, Session

NAMES = ["rabbit-1", "rabbit-2", "rabbit-3"]
DISCOVERY = [
    "cluster_formation.peer_discovery_backend = classic_config",
    *(f"cluster_formation.classic_config.nodes.{n} = {name}@localhost" for n, name in enumerate(NAMES, 1)),
]
SETTLED = "SELECT 1 FROM tenant_purge.requests WHERE finished_at IS NOT NULL AND NOT EXISTS (TABLE tenant_purge.owed)"


def leaders(node: RabbitMq) -> set[str]:
    return {queue["leader"] for queue in node.table("list_queues", "name", "leader") if queue["name"] in QUEUES}


def connections(node: RabbitMq) -> int:
    """Counts the connections in the node's log, which can be read even if the node is down. All are the worker's."""
    return node.process.log.read_text().count("authenticated and granted access")


def main(harness: Harness, freezes: bool) -> None:
    nodes = [RabbitMq(harness, name, DISCOVERY) for name in NAMES]
    postgres = Postgres(harness)
    saas, session = Saas(postgres), Session(postgres, "app")
    saas.add_tenant_to_purge(1, 10000, 30)
    for node in nodes:
        node.wait()
    lost, *others = nodes
    product = Product(harness, {**saas.urls(), "AMQP_URL": ",".join(f"{node.url()}?heartbeat=5" for node in nodes)})
    product.lines("migrate")
    worker = product.serve("worker")
    until("the worker", lambda: worker.has_logged("serving"))
    members = {len(queue["members"]) for queue in lost.table("list_queues", "members")}
    harness.check(members == {len(nodes)}, f"members of each queue: {members}")
    harness.check(leaders(lost) == {lost.node}, f"{lost.node} leads the queues")
    harness.check(connections(lost) > 0 == sum(map(connections, others)), f"the worker uses only {lost.node}")

    def rows_left() -> int:
        return sum(saas.count(1)["app"].values())

    rows = rows_left()
    product.request(1)
    until("the purge to be under way", lambda: rows_left() < rows * 0.9)
    lost.process.send(signal.SIGSTOP if freezes else signal.SIGKILL)
    lost_at = time.monotonic()
    # Let the batches that the worker has already started commit.
    time.sleep(1)
    left = rows_left()
    harness.check(
        0 < left < rows, f"{lost.node} {'froze' if freezes else 'was killed'} with {left} of {rows} rows left"
    )
    resumed = within(120, lambda: rows_left() < left)
    harness.check(resumed, f"removal resumed within {time.monotonic() - lost_at:.1f} s")
    within(120, lambda: session.rows(SETTLED))

    saas.check_purges(harness, product)
    saas.check_only_neighbours_are_left(harness)
    harness.check(worker.is_alive() and sum(map(connections, others)) > 0, "the same worker moved to another node")
    lost.process.end()
    now = leaders(others[0])
    harness.check(
        bool(now) and now <= {node.node for node in others}, f"the queues are led by {', '.join(sorted(now))}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./dev cluster")
    parser.add_argument("--freeze", action="store_true", help="freeze the node, so that its connections stay open")
    arguments = parser.parse_args()
    with trial() as current:
        main(current, arguments.freeze)
