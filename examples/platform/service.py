"""A billing service that takes part in purges, and receives the flush and the notices.

Usage: service.py SUBSCRIPTIONS_FOLDER. Each file there is a subscription. The service prints its URL, and
then each event that it receives. SERVICE_SECRET is the secret that it shares with tenant-purge.
"""

import base64
import hmac
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

SECRET = base64.b64decode(os.environ["SERVICE_SECRET"].removeprefix("whsec_"))
FOLDER = Path(sys.argv[1])
BATCH = 100


def standing(tenant: str) -> str:
    """Asks tenant-purge for the tenant's standing, so that a leaked secret is not enough to delete anything."""
    command = ["tenant-purge", "standing", "--", tenant]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def answer(call: dict[str, Any]) -> dict[str, Any]:
    if call["operation"] == "manifest":
        return {"protocol": 1, "resources": ["subscriptions"]}
    left = [file for file in FOLDER.iterdir() if file.name in call["ids"]]
    if call["operation"] == "inventory":
        return {"counts": {"subscriptions": len(left)}}
    if standing(call["tenant"]) != "deleting":
        return {"status": "blocked", "reason": "the tenant is not being deleted"}
    for file in left[:BATCH]:
        file.unlink()
    return {"status": "more" if len(left) > BATCH else "done", "removed": {"subscriptions": len(left[:BATCH])}}


class Handler(BaseHTTPRequestHandler):
    def is_signed(self, body: bytes) -> bool:
        """Checks the signature as Standard Webhooks describes. A Standard Webhooks library does this in one call."""
        sent_at = self.headers.get("webhook-timestamp", "")
        signed = f"{self.headers.get('webhook-id')}.{sent_at}.".encode() + body
        expected = b"v1," + base64.b64encode(hmac.digest(SECRET, signed, "sha256"))
        signatures = self.headers.get("webhook-signature", "").encode().split()
        is_fresh = sent_at.isdecimal() and abs(time.time() - int(sent_at)) < 300
        return is_fresh and any(hmac.compare_digest(expected, given) for given in signatures)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if not self.is_signed(body):
            return self.send_error(401)
        if self.path == "/events":
            print(body.decode(), flush=True)
        reply = json.dumps({} if self.path == "/events" else answer(json.loads(body))).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, format: str, *args: Any) -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
