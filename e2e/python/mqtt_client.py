"""An MQTT 5 connection that uses Eclipse Paho."""

import queue
import uuid
from typing import Any
from urllib.parse import urlsplit

from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

TIMEOUT_SECONDS = 60


class MqttClient:
    def __init__(self, url: str, username: str, password: str) -> None:
        address = urlsplit(url)
        self.messages: queue.Queue[Any] = queue.Queue()
        self.reason_codes: queue.Queue[Any] = queue.Queue()
        self.client = Client(CallbackAPIVersion.VERSION2, client_id=uuid.uuid4().hex, protocol=MQTTv5)
        self.client.username_pw_set(username, password)
        self.client.connect_timeout = TIMEOUT_SECONDS
        self.client.on_message = lambda _client, _data, message: self.messages.put(message)
        self.client.on_connect = lambda _client, _data, _flags, code, _properties: self.reason_codes.put(code)
        self.client.on_publish = lambda _client, _data, _id, code, _properties: self.reason_codes.put(code)
        self.client.on_subscribe = lambda _client, _data, _id, codes, _properties: self.reason_codes.put(codes[0])
        self.client.connect(address.hostname, address.port)
        self.client.loop_start()
        self.wait_for_success()

    def wait_for_success(self) -> None:
        code = self.reason_codes.get(timeout=TIMEOUT_SECONDS)
        if code.is_failure:
            raise ConnectionError(f"the broker responded with {code}")

    def poll(self) -> None:
        """Does nothing, because the library has its own thread."""

    def subscribe(self, destination: str) -> None:
        self.client.subscribe(destination, qos=1)
        self.wait_for_success()

    def send(self, destination: str, text: str, headers: dict[str, str]) -> None:
        """Sends `headers` as user properties, except those that have the name of a standard property."""
        properties = Properties(PacketTypes.PUBLISH)
        for name, value in headers.items():
            match name:
                case "ContentType" | "ResponseTopic":
                    setattr(properties, name, value)
                case "CorrelationData":
                    properties.CorrelationData = value.encode()
                case _:
                    properties.UserProperty = (name, value)
        self.client.publish(destination, text.encode(), qos=1, properties=properties)
        self.wait_for_success()

    def receive(self) -> dict[str, Any]:
        message = self.messages.get(timeout=TIMEOUT_SECONDS)
        headers = dict(getattr(message.properties, "UserProperty", []))
        for name in ("ContentType", "ResponseTopic", "CorrelationData"):
            if (value := getattr(message.properties, name, None)) is not None:
                headers[name] = value.decode() if isinstance(value, bytes) else value
        return {"destination": message.topic, "text": message.payload.decode(), "headers": headers}

    def close(self) -> None:
        self.client.disconnect()
        self.client.loop_stop()
