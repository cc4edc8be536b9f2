"""The operators: they keep a number of purges under way, and retry those that fail."""

import itertools
import random
import threading

from product import Product
from saas import NEIGHBOURS, Saas
from servers import Session

UNDER_WAY = 12


def request(saas: Saas, product: Product, chance: random.Random, stop: threading.Event) -> None:
    session = Session(saas.postgres, "app")
    for tenant in itertools.filterfalse(NEIGHBOURS.__contains__, itertools.count(1)):
        # The first has more objects than one call can delete.
        saas.add_tenant_to_purge(tenant, chance.choice([30, 100, 300, 1000]), 1100 if tenant == 1 else 9)
        # A command that fails may have committed all the same.
        while not session.rows("SELECT 1 FROM tenant_purge.requests WHERE tenant = %s", str(tenant)):
            if not product.request(tenant):
                stop.wait(0.3)
        while session.value("SELECT count(*) FROM tenant_purge.requests WHERE state <> 'completed'") >= UNDER_WAY:
            if stop.wait(0.1):
                return
        if stop.is_set():
            return


def retry(saas: Saas, product: Product, stop: threading.Event) -> None:
    session = Session(saas.postgres, "app")
    while not stop.wait(1):
        if session.rows("SELECT 1 FROM tenant_purge.requests WHERE state = 'failed'"):
            product.run("retry", "--all-failed", "--reason", "a test")
