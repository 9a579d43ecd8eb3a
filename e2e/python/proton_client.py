"""An AMQP 1.0 connection that uses Qpid Proton."""

import uuid
from base64 import b64decode
from contextlib import suppress
from typing import Any

import proton
from amqp_json import Json, decode_message, encode_message
from proton.reactor import LinkOption
from proton.utils import BlockingConnection

TIMEOUT_SECONDS = 60
MAX_CREDIT = 500
OUTCOMES = {
    proton.Delivery.ACCEPTED: "accepted",
    proton.Delivery.RELEASED: "released",
    proton.Delivery.MODIFIED: "modified",
}


def put_symbols(data: proton.Data, names: list[str]) -> None:
    if names:
        data.put_object(proton.Array(proton.UNDESCRIBED, proton.Data.SYMBOL, *map(proton.symbol, names)))


class Capabilities(LinkOption):  # type: ignore[misc]  # Proton ships no types.
    def __init__(self, names: list[str]) -> None:
        self.names = names

    def apply(self, link: proton.Link) -> None:
        put_symbols((link.target if link.is_sender else link.source).capabilities, self.names)
        if link.is_sender:
            # Artemis uses only the outcomes that are listed.
            put_symbols(link.source.outcomes, [f"amqp:{name}:list" for name in ("accepted", "rejected", "released")])


class Connection(BlockingConnection):  # type: ignore[misc]
    def on_session_remote_close(self, event: proton.Event) -> None:
        """Raises at once when RabbitMQ ends the session for a missing permission; the base class would time out."""
        if event.session.state & proton.Endpoint.LOCAL_ACTIVE and not self.closing:
            event.session.close()
            raise ConnectionError(f"the broker has ended the session: {event.session.remote_condition}")


def encode_outcome(delivery: proton.Delivery) -> Json:
    if delivery.remote_state in OUTCOMES:
        return {"outcome": OUTCOMES[delivery.remote_state]}
    condition = delivery.remote.condition
    return {"outcome": "rejected", "condition": f"{condition.name}: {condition.description}" if condition else ""}


class ProtonClient:
    def __init__(self, url: str, username: str, password: str) -> None:
        self.connection = Connection(
            url,
            timeout=TIMEOUT_SECONDS,
            user=username,
            password=password,
            allowed_mechs="PLAIN",
            allow_insecure_mechs=True,
        )
        self.receivers: dict[str, Any] = {}

    def poll(self) -> None:
        with suppress(proton.Timeout):
            self.connection.wait(lambda: False, timeout=0.005)
        if self.connection.disconnected or not self.connection.conn.state & proton.Endpoint.REMOTE_ACTIVE:
            raise ConnectionError("the broker has closed the connection")

    def send(self, target: Json, messages: list[Json]) -> list[Json]:
        return self.transfer(target, [decode_message(message).encode() for message in messages])

    def send_encoded(self, target: Json, encoded: str) -> Json:
        return self.transfer(target, [b64decode(encoded)])[0]

    def transfer(self, target: Json, messages: list[bytes]) -> list[Json]:
        options = Capabilities(target["capabilities"])
        sender = self.connection.create_sender(target["address"] or None, name=str(uuid.uuid4()), options=options)
        deliveries = []
        for message in messages:
            deliveries.append(sender.link.delivery(sender.link.delivery_tag()))
            sender.link.stream(message)
            sender.link.advance()
        for delivery in deliveries:
            self.connection.wait(lambda delivery=delivery: delivery.remote_state, msg="waiting for an outcome")
        outcomes = [encode_outcome(delivery) for delivery in deliveries]
        sender.close()
        return outcomes

    def attach(self, source: Json, link: str) -> str:
        address = source["address"] or None
        options = Capabilities(source["capabilities"])
        receiver = self.connection.create_receiver(address, credit=0, dynamic=not address, name=link, options=options)
        self.receivers[link] = receiver
        return str(receiver.link.remote_source.address)

    def receive(self, link: str, max_count: int, idle_timeout: float) -> list[Json]:
        receiver = self.receivers[link]
        messages: list[Json] = []
        with suppress(proton.Timeout):
            while len(messages) < max_count:
                if not receiver.fetcher.has_message:
                    missing_credit = min(max_count - len(messages), MAX_CREDIT) - receiver.link.credit
                    if missing_credit > 0:
                        receiver.link.flow(missing_credit)
                    self.connection.wait(lambda: receiver.fetcher.has_message, timeout=idle_timeout)
                messages.append(encode_message(receiver.fetcher.pop()))
                if receiver.fetcher.unsettled:
                    receiver.accept()
        self.poll()
        return messages

    def detach(self, link: str) -> None:
        self.receivers.pop(link).close()

    def close(self) -> None:
        self.connection.close()
