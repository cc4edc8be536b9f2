"""Prints measurements with their spread."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        sys.exit(f"wrong result: {otherwise}")


def p99(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def show(label: str, values: Sequence[float], unit: str) -> None:
    median = statistics.median(values)
    print(f"  {label:<44} {median:8.2f} {unit:<5} ({min(values):.2f} to {max(values):.2f})", flush=True)


def compare(baseline: str, theirs: Sequence[float], label: str, ours: Sequence[float]) -> None:
    show(baseline, theirs, "s")
    show(label, ours, "s")
    show("ratio, run by run", [slow / fast for slow, fast in zip(theirs, ours, strict=True)], "times")
