"""A TCP proxy that cuts connections, at any moment or just as PostgreSQL is sent a COMMIT."""

import asyncio
import contextlib
import re
import threading
from dataclasses import dataclass, field

from harness import free_port

COMMIT = b"COMMIT\0"
# Matches, in what the client sends, a statement that deletes the application's rows.
REMOVAL = re.compile(rb'DELETE FROM (?!"?tenant_purge)')
# Matches, in what the server sends, the command tag of a statement that has changed a row.
CHANGE = re.compile(rb"(INSERT 0|UPDATE|DELETE) [1-9]\d*\0")
# The ReadyForQuery message that the server sends when no transaction is open.
IDLE = b"Z\0\0\0\5I"


@dataclass
class CommitCut:
    """A request to cut a connection at its next COMMIT.

    `for_batch` chooses between the COMMIT of a batch and that of any other transaction that has written. With
    `forwards_commit`, the server receives the COMMIT and only its response is lost. `done` is set after the cut.
    """

    for_batch: bool
    forwards_commit: bool
    done: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class Link:
    client: asyncio.StreamWriter
    server: asyncio.StreamWriter
    has_removed: bool = False
    has_written: bool = False


class TcpProxy:
    def __init__(self, target: int) -> None:
        self.target, self.port = target, free_port()
        self.links: set[Link] = set()
        self.commit_cuts: list[CommitCut] = []
        self.loop = asyncio.new_event_loop()
        self.listener = self.loop.run_until_complete(asyncio.start_server(self.relay, "127.0.0.1", self.port))
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def cut_all(self) -> bool:
        """Cuts all open connections. Returns whether there were any."""

        async def abort() -> bool:
            for link in self.links:
                link.client.transport.abort()
            return bool(self.links)

        return asyncio.run_coroutine_threadsafe(abort(), self.loop).result()

    def cut_at_commit(self, cut: CommitCut, seconds: float) -> bool:
        """Waits up to `seconds` for a COMMIT that matches `cut`, and cuts its connection. Returns whether one came."""
        self.loop.call_soon_threadsafe(self.commit_cuts.append, cut)
        cut.done.wait(seconds)
        self.loop.call_soon_threadsafe(self.commit_cuts.remove, cut)
        return cut.done.is_set()

    async def relay(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with contextlib.closing(client), contextlib.suppress(OSError):
            from_server, server = await asyncio.open_connection("127.0.0.1", self.target)
            self.links.add(link := Link(client, server))
            await asyncio.gather(self.relay_to_server(from_client, link), self.relay_to_client(from_server, link))
            self.links.remove(link)

    async def relay_to_server(self, reader: asyncio.StreamReader, link: Link) -> None:
        with contextlib.closing(link.server), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                link.has_removed |= bool(REMOVAL.search(data))
                cut = self.cut_for(link) if COMMIT in data else None
                if cut is None or cut.forwards_commit:
                    link.server.write(data)
                if cut is not None:
                    link.client.transport.abort()
                    cut.done.set()
                    return
                await link.server.drain()

    async def relay_to_client(self, reader: asyncio.StreamReader, link: Link) -> None:
        with contextlib.closing(link.client), contextlib.suppress(OSError):
            while (data := await reader.read(65536)) and not link.client.is_closing():
                link.has_written |= bool(CHANGE.search(data))
                if IDLE in data:
                    link.has_removed = link.has_written = False
                link.client.write(data)
                await link.client.drain()

    def cut_for(self, link: Link) -> CommitCut | None:
        if not (link.has_written or link.has_removed):
            return None
        pending = [cut for cut in self.commit_cuts if not cut.done.is_set()]
        return next((cut for cut in pending if cut.for_batch == link.has_removed), None)
