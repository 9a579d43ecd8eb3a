"""Sends the same probe messages to several RabbitMQ virtual hosts, and reports the queues that each one reaches.

Every message is rejected twice, so a route includes two dead-letter hops. The request is read from standard input,
and the routes of each virtual host are written to standard output, both as JSON.
"""

import json
import sys
import time
from typing import Any

import pika

TIMEOUT_SECONDS = 60
MAX_DEATH_COUNT = 2


class VirtualHost:
    def __init__(self, request: dict[str, Any], name: str) -> None:
        parameters = pika.ConnectionParameters(
            "127.0.0.1",
            request["port"],
            virtual_host=name,
            credentials=pika.PlainCredentials(**request["login"]),
            heartbeat=0,
            socket_timeout=TIMEOUT_SECONDS,
            stack_timeout=TIMEOUT_SECONDS,
        )
        self.channel = pika.BlockingConnection(parameters).channel()
        self.channel.confirm_delivery()
        self.routes: set[str] = set()

    def redeclare(self, definitions: dict[str, Any]) -> None:
        """Declares the objects as their own clients would. The broker closes the channel if one has changed."""
        for queue in definitions["queues"]:
            self.channel.queue_declare(queue["name"], durable=True, arguments=queue.get("arguments"))
        for exchange in definitions["exchanges"]:
            self.channel.exchange_declare(
                exchange["name"],
                exchange["type"],
                durable=True,
                internal=exchange.get("internal", False),
                arguments=exchange.get("arguments"),
            )

    def publish(self, probe: dict[str, Any]) -> None:
        properties = pika.BasicProperties(headers=probe["headers"])
        self.channel.basic_publish(probe["exchange"], probe["key"], json.dumps(probe).encode(), properties)

    def drain(self, queue: str) -> bool:
        """Records and settles the messages in `queue`. Returns whether there was one."""
        has_messages = False
        while True:
            method, properties, body = self.channel.basic_get(queue)
            if method is None or method.delivery_tag is None or properties is None or body is None:
                return has_messages
            has_messages = True
            deaths: Any = (properties.headers or {}).get("x-death", [])
            death_count = sum(death["count"] for death in deaths)
            route = f"{body.decode()} reaches {queue} with the key {method.routing_key!r} after {death_count} deaths"
            if death_count < MAX_DEATH_COUNT and route not in self.routes:
                self.channel.basic_reject(method.delivery_tag, requeue=False)
            else:
                self.channel.basic_ack(method.delivery_tag)
            self.routes.add(route)


def main() -> None:
    request = json.load(sys.stdin)
    hosts = {name: VirtualHost(request, name) for name in request["virtual_hosts"]}
    hosts[request["redeclare_in"]].redeclare(request["definitions"])
    for host in hosts.values():
        for probe in request["probes"]:
            host.publish(probe)
    # Dead-lettering is asynchronous, so a difference counts only once the timeout has passed.
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        results = [host.drain(queue) for host in hosts.values() for queue in request["queues"]]
        are_equal = len({frozenset(host.routes) for host in hosts.values()}) == 1
        if any(results):
            deadline = time.monotonic() + TIMEOUT_SECONDS
        elif are_equal or time.monotonic() > deadline:
            break
        else:
            time.sleep(0.1)
    json.dump({name: sorted(host.routes) for name, host in hosts.items()}, sys.stdout)


if __name__ == "__main__":
    main()
