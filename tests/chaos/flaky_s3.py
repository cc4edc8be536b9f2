"""An HTTP proxy in front of the S3 server, which makes the requests that match an `Outage` fail."""

import http.client
import os
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from harness import free_port, within

ERRORS = {500: "InternalError", 503: "SlowDown"}


@dataclass(eq=False)
class Outage:
    bucket: str
    methods: tuple[str, ...]
    # The HTTP status to answer with. If it is None, the request is forwarded and its response is dropped.
    status: int | None
    hits: int = 0


class FlakyS3(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", free_port()), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.target = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc
        self.outages: list[Outage] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def apply_outage(self, outage: Outage, timeout: float, seconds: float) -> bool:
        """Applies the outage until `seconds` after the first request that it affects.

        Returns whether there was such a request, for which it waits up to `timeout` seconds.
        """
        self.outages.append(outage)
        if within(timeout, lambda: outage.hits):
            time.sleep(seconds)
        self.outages.remove(outage)
        return outage.hits > 0


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FlakyS3

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            # The worker that sent the request was killed, or `relay` is dropping the response.
            self.close_connection = True

    def relay(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionError
        bucket = urlsplit(self.path).path.split("/")[1]
        outage = next((o for o in list(self.server.outages) if o.bucket == bucket and self.command in o.methods), None)
        if outage:
            outage.hits += 1
        if outage and outage.status:
            return self.answer(outage.status, [], f"<Error><Code>{ERRORS[outage.status]}</Code></Error>".encode())
        connection = http.client.HTTPConnection(self.server.target)
        # The Host header is part of the signature, so it is forwarded unchanged.
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        content = response.read()
        connection.close()
        if outage:
            raise ConnectionError
        self.answer(response.status, response.getheaders(), content)

    def answer(self, status: int, headers: list[tuple[str, str]], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
