"""The worker processes. A worker that is killed is replaced, as a process supervisor would replace it."""

import itertools
import signal
import threading
import time

from product import Product


class Fleet:
    def __init__(self, product: Product, size: int) -> None:
        self.product, self.size = product, size
        self.lock = threading.Lock()
        self.names = (f"worker-{number}" for number in itertools.count(1))
        self.workers = {name: product.serve(name) for name in itertools.islice(self.names, size)}
        self.died_serving: list[str] = []

    def serving(self) -> list[str]:
        with self.lock:
            return [name for name, worker in self.workers.items() if worker.is_alive() and worker.has_logged("serving")]

    def replace_exited(self) -> None:
        """Replaces the workers that have exited or were killed.

        A worker may exit if a server is down while it starts. Once it is serving it must not exit, so such an exit is
        recorded in `died_serving`.
        """
        with self.lock:
            for name, worker in list(self.workers.items()):
                if not worker.is_alive():
                    del self.workers[name]
                    if worker.has_logged("serving"):
                        self.died_serving.append(name)
            for name in itertools.islice(self.names, self.size - len(self.workers)):
                self.workers[name] = self.product.serve(name)

    def kill(self, name: str) -> bool:
        with self.lock:
            if worker := self.workers.pop(name, None):
                worker.end()
            return worker is not None

    def freeze(self, name: str, seconds: float) -> bool:
        if worker := self.workers.get(name):
            worker.send(signal.SIGSTOP)
            time.sleep(seconds)
            worker.send(signal.SIGCONT)
        return worker is not None
