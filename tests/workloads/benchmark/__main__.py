"""Times tenant-purge beside what teams do by hand, on identical copies, and checks each result."""

import argparse

from . import objects, rows

CASES = {
    "large": rows.large,
    "plain": rows.plain,
    "unindexed": rows.unindexed,
    "cascade": rows.cascade,
    "small_cascade": rows.small_cascade,
    "scattered": rows.scattered,
    "trials": rows.trials,
    "objects": objects.versions,
    "workers": rows.workers,
    "interfaces": rows.interfaces,
    "neighbours": rows.neighbours,
    "latency": rows.latency,
    "scale": rows.scale,
}

parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}, or all (default: large)")
parser.add_argument("--runs", type=int, default=3, help="of each case (default: 3)")
arguments = parser.parse_args()
names = list(CASES) if arguments.cases == ["all"] else arguments.cases or ["large"]
for name in names:
    if name not in CASES:
        parser.error(f"there is no case {name}")
for name in names:
    print(f"{name}: {CASES[name].__doc__}", flush=True)
    CASES[name](arguments.runs)
