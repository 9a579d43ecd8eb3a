"""Receives orders from the queue `orders`, requests a price from `pricing`, and publishes each to `events`."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.request import Request, urlopen

SIDECAR_URL = os.environ.get("QUEUESIDE_URL", "http://127.0.0.1:7070")


def post_json(path: str, message: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    request = Request(SIDECAR_URL + path, json.dumps(message).encode(), headers)
    with urlopen(request) as response:
        return json.load(response)


def handle_order(body: bytes) -> int:
    """Returns the status that tells the sidecar how to settle the order."""
    try:
        order = json.loads(body)
        item = {"sku": order["sku"], "quantity": order["quantity"]}
    except ValueError, KeyError, TypeError:
        return 400  # Dead-lettered.
    try:
        total_cents = post_json("/v1/request/pricing", item)["totalCents"]
        if total_cents is None:
            return 422  # Dead-lettered: unknown SKU.
        post_json("/v1/send/events", {**order, "totalCents": total_cents})
    except OSError:
        return 500  # Redelivered later.
    return 204  # Acked.


class OrderHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(handle_order(body))
        self.end_headers()


if __name__ == "__main__":
    port = int(os.environ.get("PORT", "8080"))
    ThreadingHTTPServer(("127.0.0.1", port), OrderHandler).serve_forever()
