"""A producer and consumers that use pika as a company's existing services would, for the adoption guide's test.

Each has its own connection, never reconnects, and records any error. The producer also declares the topology again and
again, as a restarting service does. Each request and response is one line of JSON.
"""

import json
import sys
import threading
from collections.abc import Callable
from typing import Any

import pika
from pika.adapters.blocking_connection import BlockingChannel

PUBLISH_INTERVAL_SECONDS = 0.05
DECLARATION_INTERVAL = 20
EXCHANGES = {"order-events": "topic", "tasks": "direct", "failures": "fanout"}
QUEUES: dict[str, dict[str, Any]] = {
    "invoices": {"x-queue-type": "quorum", "x-dead-letter-exchange": "failures"},
    "invoices.dlq": {"x-queue-type": "classic"},
    "shipping": {"x-queue-type": "classic", "x-max-length": 1_000_000},
    "history": {"x-queue-type": "stream"},
    "emails": {"x-queue-type": "quorum"},
    "audit": {"x-queue-type": "classic", "x-max-priority": 5},
}
BINDINGS = [
    ("order-events", "order.paid", "invoices"),
    ("order-events", "order.*", "shipping"),
    ("order-events", "#", "history"),
    ("failures", "", "invoices.dlq"),
    ("tasks", "email", "emails"),
    ("amq.fanout", "", "audit"),
]
ROUTES = [("order-events", "order.paid"), ("tasks", "email"), ("amq.fanout", "")]


def declare_topology(channel: BlockingChannel) -> None:
    for exchange, exchange_type in EXCHANGES.items():
        channel.exchange_declare(exchange, exchange_type, durable=True)
    for queue, arguments in QUEUES.items():
        channel.queue_declare(queue, durable=True, arguments=arguments)
    for exchange, key, queue in BINDINGS:
        channel.queue_bind(queue, exchange, key)


class Services:
    def __init__(self, url: str) -> None:
        self.parameters = pika.URLParameters(url)
        self.published_count = 0
        self.received: dict[str, list[tuple[str, str]]] = {}
        self.errors: list[str] = []
        self.threads: dict[str, tuple[threading.Thread, threading.Event]] = {}

    def start(self, queues: list[str]) -> None:
        with pika.BlockingConnection(self.parameters) as connection:
            declare_topology(connection.channel())
        self.start_thread("producer", self.produce)
        for queue in queues:
            self.received[queue] = []
            self.start_thread(queue, self.consume)

    def stop(self, name: str) -> None:
        thread, stop_event = self.threads.pop(name)
        stop_event.set()
        thread.join()

    def get_report(self) -> dict[str, Any]:
        received = {queue: list(messages) for queue, messages in self.received.items()}
        return {"published_count": self.published_count, "received": received, "errors": list(self.errors)}

    def start_thread(self, name: str, serve: Callable[[str, BlockingChannel, threading.Event], None]) -> None:
        stop_event = threading.Event()

        def run_service() -> None:
            try:
                with pika.BlockingConnection(self.parameters) as connection:
                    serve(name, connection.channel(), stop_event)
            except Exception as error:  # noqa: BLE001 - the error is reported to the test
                self.errors.append(f"{name}: {error!r}")

        thread = threading.Thread(target=run_service, daemon=True)
        self.threads[name] = (thread, stop_event)
        thread.start()

    def produce(self, _name: str, channel: BlockingChannel, stop_event: threading.Event) -> None:
        """Publishes each number on every route. A nack or a returned message raises an error."""
        channel.confirm_delivery()
        properties = pika.BasicProperties(delivery_mode=2)
        while not stop_event.wait(PUBLISH_INTERVAL_SECONDS):
            if self.published_count % DECLARATION_INTERVAL == 0:
                declare_topology(channel)
            for exchange, key in ROUTES:
                channel.basic_publish(exchange, key, str(self.published_count).encode(), properties, mandatory=True)
            self.published_count += 1

    def consume(self, queue: str, channel: BlockingChannel, stop_event: threading.Event) -> None:
        channel.basic_qos(prefetch_count=10)
        for method, _, body in channel.consume(queue, inactivity_timeout=0.1):
            if stop_event.is_set():
                return
            if method is not None and method.delivery_tag is not None and body is not None:
                self.received[queue].append((str(method.routing_key), body.decode()))
                channel.basic_ack(method.delivery_tag)
        raise RuntimeError("the broker cancelled the consumer")


def main() -> None:
    services = Services(sys.argv[1])
    for line in sys.stdin:
        request = json.loads(line)
        result = getattr(services, request["method"])(**request["arguments"])
        print(json.dumps({"call": request["call"], "result": result}), flush=True)


if __name__ == "__main__":
    main()
