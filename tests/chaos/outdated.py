"""Checks that PostgreSQL 14 and RabbitMQ 3.9 are refused before anything is removed. Run it with `./dev outdated`."""

import os

from harness import Harness, trial
from product import Product
from saas import Saas
from servers import Postgres, RabbitMq


def main(harness: Harness) -> None:
    path = f"{os.environ['OUTDATED_PATH']}:{os.environ['PATH']}"
    old_rabbitmq, old_postgres = RabbitMq(harness, path=path), Postgres(harness, "old-postgres", path)
    saas = Saas(Postgres(harness))
    saas.add_tenant_to_purge(1, 100, 3)
    product = Product(harness, {**saas.urls(), "AMQP_URL": ""})
    before = saas.rows(), saas.objects.versions()
    old_rabbitmq.wait()
    delete = "delete", "1", "--yes", "--reason", "a test"
    for variable, url, words in [
        ("DATABASE_URL", old_postgres.url("postgres"), "older than 15"),
        ("CRM_DATABASE_URL", old_postgres.url("postgres"), "older than 15"),
        ("AMQP_URL", old_rabbitmq.url(), "older than 3.10"),
    ]:
        done = product.run(*delete, **{variable: url})
        harness.check(done.returncode == 2 and words in done.stderr, f"{variable}: {done.stderr.strip()}")
    harness.check((saas.rows(), saas.objects.versions()) == before, "nothing was removed")

    print("Without those servers:")
    product.lines(*delete)
    saas.check_purges(harness, product)
    saas.check_only_neighbours_are_left(harness)


if __name__ == "__main__":
    with trial() as current:
        main(current)
