"""Simulated operators, who keep a fixed number of purges open and retry those that fail."""

import itertools
import random
import threading

from product import Product
from saas import NEIGHBOURS, Saas
from servers import Session

OPEN_PURGES = 12


def request(saas: Saas, product: Product, rng: random.Random, stop: threading.Event) -> None:
    session = Session(saas.postgres, "app")
    for tenant in itertools.filterfalse(NEIGHBOURS.__contains__, itertools.count(1)):
        # Tenant 1 gets more object versions than one S3 call can delete.
        saas.add_tenant_to_purge(tenant, rng.choice([30, 100, 300, 1000]), 1100 if tenant == 1 else 9)
        # A `request` command that fails may still have committed, so ask the database whether the request exists.
        while not session.rows("SELECT 1 FROM tenant_purge.requests WHERE tenant = %s", str(tenant)):
            if not product.request(tenant):
                stop.wait(0.3)
        while session.value("SELECT count(*) FROM tenant_purge.requests WHERE state <> 'completed'") >= OPEN_PURGES:
            if stop.wait(0.1):
                return
        if stop.is_set():
            return


def retry(saas: Saas, product: Product, stop: threading.Event) -> None:
    session = Session(saas.postgres, "app")
    while not stop.wait(1):
        if session.rows("SELECT 1 FROM tenant_purge.requests WHERE state = 'failed'"):
            product.run("retry", "--all-failed", "--reason", "a test")
