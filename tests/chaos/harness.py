"""The harness of every trial: a temporary folder, child processes that end with the trial, and checks."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# These ports are below the ephemeral range. Otherwise an outgoing connection could take the port of a stopped server.
PORTS = iter(range(random.randrange(10000, 19000), 20000))


def free_port() -> int:
    for port in PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def within(seconds: float, probe: Callable[[], T]) -> T:
    """Polls until the answer is true or the time is up, and returns the last answer."""
    deadline = time.monotonic() + seconds
    while not (answer := probe()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return answer


def until(what: str, probe: Callable[[], T | None], seconds: float = 120) -> T:
    if not (answer := within(seconds, probe)):
        raise TimeoutError(f"gave up waiting for {what}")
    return answer


class Process:
    """A child in its own process group, so that a signal reaches both a start script and the server that it runs."""

    def __init__(self, command: Sequence[str | Path], log: Path, env: Mapping[str, str]) -> None:
        with log.open("ab") as out:
            self.log, self.offset = log, out.tell()
            self.child = subprocess.Popen(
                command, cwd=log.parent, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out, process_group=0
            )

    def has_logged(self, words: str) -> bool:
        return words.encode() in self.log.read_bytes()[self.offset :]

    def is_alive(self) -> bool:
        return self.child.poll() is None

    def send(self, number: signal.Signals) -> None:
        if self.is_alive():
            os.killpg(self.child.pid, number)

    def end(self, number: signal.Signals = signal.SIGKILL) -> None:
        self.send(number)
        self.child.wait()


class Harness:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.failures = 0
        self.lock = threading.Lock()
        self.children: list[tuple[Process, signal.Signals]] = []

    def start(
        self,
        name: str,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        last_signal: signal.Signals = signal.SIGKILL,
    ) -> Process:
        with self.lock:
            process = Process(command, self.folder / f"{name}.log", {**os.environ, **env})
            self.children.append((process, last_signal))
        return process

    def close(self) -> None:
        # The lock is never released, so that a thread that is still running cannot start another process.
        self.lock.acquire()
        for process, last_signal in reversed(self.children):
            process.end(last_signal)

    def check(self, holds: bool, claim: str) -> None:
        self.failures += not holds
        print(f"{'ok    ' if holds else 'FAILED'}  {claim}")


@contextlib.contextmanager
def trial() -> Iterator[Harness]:
    """Runs a trial in a temporary folder. If a check fails, exits with 1 and keeps the folder's logs and data."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: sys.exit(130))
    # The folder is not under TMPDIR, because the user that PostgreSQL runs as may be unable to enter that.
    folder = Path(tempfile.mkdtemp(prefix="tenant-purge.", dir="/tmp"))
    folder.chmod(0o711)
    try:
        with contextlib.closing(Harness(folder)) as current:
            yield current
        if current.failures:
            sys.exit(1)
    except BaseException:
        print(f"The logs are in {folder}", file=sys.stderr)
        raise
    shutil.rmtree(folder)
