"""Replies to requests on the queue `pricing`. The HTTP response is the reply."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

UNIT_PRICES_CENTS: dict[str, int] = {"tea": 450, "coffee": 700}


class PricingHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            item = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)))
            unit_price = UNIT_PRICES_CENTS.get(item["sku"])
            total_cents = None if unit_price is None else unit_price * int(item["quantity"])
        except ValueError, KeyError, TypeError:
            self.send_error(400)  # Dead-letters the request.
            return
        reply = json.dumps({"totalCents": total_cents}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


if __name__ == "__main__":
    port = int(os.environ.get("PORT", "8080"))
    ThreadingHTTPServer(("127.0.0.1", port), PricingHandler).serve_forever()
