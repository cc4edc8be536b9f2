"""Checks that PostgreSQL 14 and RabbitMQ 3.9 are refused before anything is removed. Run it with `./dev outdated`."""

import os

from product import Product
from saas import Saas
from servers import Postgres, RabbitMq
from stage import Stage, stage


def main(stage: Stage) -> None:
    path = f"{os.environ['OUTDATED_PATH']}:{os.environ['PATH']}"
    old_rabbitmq, old_postgres = RabbitMq(stage, path=path), Postgres(stage, "old-postgres", path)
    saas = Saas(Postgres(stage))
    saas.add_tenant_to_purge(1, 100, 3)
    product, before = Product(stage, {**saas.urls(), "AMQP_URL": ""}), (saas.rows(), saas.objects.versions())
    old_rabbitmq.wait()
    delete = "delete", "1", "--yes", "--reason", "a test"
    for variable, url, words in [
        ("DATABASE_URL", old_postgres.url("postgres"), "older than 15"),
        ("CRM_DATABASE_URL", old_postgres.url("postgres"), "older than 15"),
        ("AMQP_URL", old_rabbitmq.url(), "older than 3.10"),
    ]:
        done = product.run(*delete, **{variable: url})
        stage.check(done.returncode == 2 and words in done.stderr, f"{variable}: {done.stderr.strip()}")
    stage.check((saas.rows(), saas.objects.versions()) == before, "nothing was removed")

    print("Without those servers:")
    product.lines(*delete)
    saas.check_purges(stage, product)
    saas.check_only_neighbours_are_left(stage)


if __name__ == "__main__":
    with stage() as current:
        main(current)
