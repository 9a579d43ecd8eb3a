"""Executes the fixtures' requests on third-party clients. Each request and response is one line of JSON.

Each client is one connection with its own thread, so a blocked client does not delay the others.
"""

import json
import queue
import sys
import threading
from contextlib import suppress
from typing import Any

# A conda environment has only some of the libraries.
lazy from mqtt_client import MqttClient
lazy from pika_client import PikaClient
lazy from proton_client import ProtonClient
lazy from stomp_client import StompClient

Request = dict[str, Any]

stdout_lock = threading.Lock()


def get_client_class(library: str) -> type[MqttClient | PikaClient | ProtonClient | StompClient]:
    match library:
        case "mqtt":
            return MqttClient
        case "pika":
            return PikaClient
        case "proton":
            return ProtonClient
        case "stomp":
            return StompClient
        case _:
            raise ValueError(f"unknown library {library!r}")


def write_response(request: Request, **fields: Any) -> None:
    line = json.dumps({"call": request["call"], **fields}, default=repr)
    with stdout_lock:
        print(line, flush=True)


def serve_client(connect_request: Request, requests: queue.Queue[Request]) -> None:
    arguments = connect_request["arguments"]
    try:
        client = get_client_class(arguments["library"])(arguments["url"], **arguments["login"])
    except Exception as error:  # noqa: BLE001 - the error is returned to the caller
        write_response(connect_request, error=repr(error))
        return
    write_response(connect_request, result=None)
    while True:
        try:
            request = requests.get(timeout=0.5)
        except queue.Empty:
            # Polling sends heartbeats. If the connection is closed, the next request reports it.
            with suppress(Exception):
                client.poll()
            continue
        try:
            write_response(request, result=getattr(client, request["method"])(**request["arguments"]))
        except Exception as error:  # noqa: BLE001 - the error is returned to the caller
            write_response(request, error=f"{type(error).__name__}: {error}")
        if request["method"] == "close":
            return


def main() -> None:
    clients: dict[str, queue.Queue[Request]] = {}
    for line in sys.stdin:
        request = json.loads(line)
        name = request["client"]
        if request["method"] == "connect":
            clients[name] = queue.Queue()
            threading.Thread(target=serve_client, args=(request, clients[name]), daemon=True).start()
        elif request["method"] == "close":
            clients.pop(name).put(request)
        else:
            clients[name].put(request)


if __name__ == "__main__":
    main()
