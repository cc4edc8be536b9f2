"""Tenants that are not purged, and keep writing. Each acknowledged write must still be there at the end."""

import itertools
import random
import threading

from saas import IDS, Saas
from servers import Session

# Both statements are idempotent, because `Session` repeats a statement whose response was lost.
CONTACT = """
    WITH contact AS (INSERT INTO contacts VALUES (%s, %s, %s) ON CONFLICT (id) DO UPDATE SET name = excluded.name
                     RETURNING *),
         note AS (INSERT INTO notes SELECT %s, id, name FROM contact ON CONFLICT (id) DO UPDATE SET body = excluded.body
                  RETURNING *)
    SELECT 'contacts', id, contact::text FROM contact UNION ALL SELECT 'notes', id, note::text FROM note"""
EVENT = """
    INSERT INTO events VALUES (%s, %s, %s) ON CONFLICT (id) DO UPDATE SET body = excluded.body
    RETURNING 'events', id, events::text"""


def write(saas: Saas, neighbour: int, rng: random.Random, stop: threading.Event) -> int:
    """Writes for this neighbour until `stop` is set. Returns how many writes were acknowledged."""
    app, crm = Session(saas.postgres, "app"), Session(saas.postgres, "crm")
    writes = 0
    unused_ids = itertools.count(neighbour * IDS + IDS // 2)
    while not stop.wait(0.1):
        new, text = next(unused_ids), f"write {writes}"
        key = rng.choice([new, neighbour * IDS + rng.randint(1, 1000)])
        for rows in app.rows(CONTACT, key, neighbour, text, new), crm.rows(EVENT, key, neighbour, text):
            saas.neighbours_rows.update({(table, row): whole for table, row, whole in rows})
            writes += 1
        if rng.random() < 0.1:
            saas.neighbours_versions.update(saas.objects.put(f"w/{neighbour}/{rng.randrange(50)}", text))
            writes += 1
    return writes
