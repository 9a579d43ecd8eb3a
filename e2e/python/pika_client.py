"""An AMQP 0-9-1 connection that uses pika."""

from typing import Any
from urllib.parse import urlsplit

import pika
from amqp_json import Json

TIMEOUT_SECONDS = 60
NOT_FOUND = 404
PROPERTY_NAMES = (
    "message_id",
    "correlation_id",
    "reply_to",
    "content_type",
    "type",
    "app_id",
    "user_id",
    "timestamp",
    "priority",
    "expiration",
    "headers",
)


class PikaClient:
    def __init__(self, url: str, username: str, password: str) -> None:
        address = urlsplit(url)
        if address.hostname is None or address.port is None:
            raise ValueError(f"{url} needs a host and a port")
        credentials = pika.PlainCredentials(username, password)
        parameters = pika.ConnectionParameters(
            address.hostname,
            address.port,
            credentials=credentials,
            socket_timeout=TIMEOUT_SECONDS,
            stack_timeout=TIMEOUT_SECONDS,
        )
        self.connection = pika.BlockingConnection(parameters)
        self.channel = self.connection.channel()
        self.channel.confirm_delivery()
        self.channel.basic_qos(prefetch_count=1)

    def poll(self) -> None:
        self.connection.process_data_events()

    def get_queue_counts(self, queue: str) -> tuple[int, int] | None:
        try:
            declare_ok: Any = self.channel.queue_declare(queue, passive=True).method
        except pika.exceptions.ChannelClosedByBroker as error:
            if error.reply_code == NOT_FOUND:
                return None
            raise
        return declare_ok.message_count, declare_ok.consumer_count

    def send(self, exchange: str, key: str, message: Json) -> None:
        properties = pika.BasicProperties(**{field: message[field] for field in PROPERTY_NAMES})
        self.channel.basic_publish(exchange, key, message["text"].encode(), properties)

    def receive(self, queue: str) -> Json:
        method, properties, body = next(self.channel.consume(queue, inactivity_timeout=TIMEOUT_SECONDS))
        if method is None or method.delivery_tag is None or body is None:
            raise TimeoutError(f"received no message from {queue} within {TIMEOUT_SECONDS}s")
        self.channel.basic_ack(method.delivery_tag)
        self.channel.cancel()
        return {"text": body.decode(), **{field: getattr(properties, field) for field in PROPERTY_NAMES}}

    def declare_exclusive_queue(self) -> str:
        return str(self.channel.queue_declare("", exclusive=True).method.queue)

    def bind_exchange(self, source: str, destination: str, key: str) -> None:
        self.channel.exchange_bind(destination, source, key)

    def close(self) -> None:
        self.connection.close()
