"""A STOMP 1.2 connection that uses stomp.py."""

import queue
import uuid
from typing import Any
from urllib.parse import urlsplit

import stomp

TIMEOUT_SECONDS = 60


class StompClient:
    def __init__(self, url: str, username: str, password: str) -> None:
        address = urlsplit(url)
        self.messages: queue.Queue[Any] = queue.Queue()
        self.responses: queue.Queue[Any] = queue.Queue()
        self.connection = stomp.Connection12([(address.hostname, address.port)], vhost="/", timeout=TIMEOUT_SECONDS)
        self.connection.set_listener("client", self)
        self.connection.connect(username, password, wait=True)

    def on_message(self, frame: Any) -> None:
        self.messages.put(frame)

    def on_receipt(self, frame: Any) -> None:
        self.responses.put(frame)

    def on_error(self, frame: Any) -> None:
        self.responses.put(frame)

    def wait_for_receipt(self) -> None:
        frame = self.responses.get(timeout=TIMEOUT_SECONDS)
        if frame.cmd != "RECEIPT":
            raise ConnectionError(f"the broker responded with {frame}")

    def poll(self) -> None:
        """Does nothing, because the library has its own thread."""

    def subscribe(self, destination: str) -> None:
        self.connection.subscribe(destination, uuid.uuid4().hex, receipt="subscribed")
        self.wait_for_receipt()

    def send(self, destination: str, text: str, headers: dict[str, str]) -> None:
        self.connection.send(destination, text, headers=headers, receipt="sent")
        self.wait_for_receipt()

    def receive(self) -> dict[str, Any]:
        frame = self.messages.get(timeout=TIMEOUT_SECONDS)
        return {"destination": frame.headers["destination"], "text": frame.body, "headers": frame.headers}

    def close(self) -> None:
        self.connection.disconnect()
