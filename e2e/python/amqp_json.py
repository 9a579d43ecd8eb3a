"""Converts between Proton messages and the JSON format of the Rust fixture `ProtonMessage`."""

import uuid
from base64 import b64decode, b64encode
from typing import Any

import proton

Json = dict[str, Any]

SCALARS: dict[str, Any] = {
    "bool": bool,
    "byte": proton.byte,
    "short": proton.short,
    "int": proton.int32,
    "long": int,
    "ubyte": proton.ubyte,
    "ushort": proton.ushort,
    "uint": proton.uint,
    "ulong": proton.ulong,
    "float": proton.float32,
    "double": float,
    "char": proton.char,
    "timestamp": proton.timestamp,
    "string": str,
    "symbol": proton.symbol,
}
SCALAR_NAMES = {scalar_type: name for name, scalar_type in SCALARS.items()}
TEXT_FIELDS = {
    "to": "address",
    "reply_to": "reply_to",
    "subject": "subject",
    "content_type": "content_type",
    "content_encoding": "content_encoding",
    "group_id": "group_id",
}
TIME_FIELDS = {"ttl_ms": "ttl", "expires_at": "expiry_time", "created_at": "creation_time"}


def decode_value(typed_value: Json) -> Any:
    value: Any = typed_value.get("value")
    match typed_value["type"]:
        case "null":
            return None
        case "uuid":
            return uuid.UUID(value)
        case "binary":
            return b64decode(value)
        case "list":
            return [decode_value(item) for item in value]
        case "map":
            return {decode_value(key): decode_value(item) for key, item in value}
        case name:
            return SCALARS[name](value)


def encode_value(value: Any) -> Json:
    match value:
        case None:
            return {"type": "null"}
        case uuid.UUID():
            return {"type": "uuid", "value": str(value)}
        case bytes() | memoryview():
            return {"type": "binary", "value": b64encode(value).decode()}
        case list():
            return {"type": "list", "value": [encode_value(item) for item in value]}
        case dict():
            return {"type": "map", "value": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
        case _ if type(value) in SCALAR_NAMES:
            return {"type": SCALAR_NAMES[type(value)], "value": value}
        case _:
            return {"type": "other", "value": repr(value)}


def decode_message(fields: Json) -> proton.Message:
    message = proton.Message(durable=fields["durable"], delivery_count=fields["delivery_count"])
    body = fields["body"]
    message.inferred = body["section"] != "value"
    if body["section"] == "value":
        message.body = decode_value(body["value"])
    elif body["section"] != "none":
        message.body = decode_value({"type": "binary" if body["section"] == "data" else "list", "value": body["value"]})
    for name in ("id", "correlation_id"):
        if fields[name] is not None:
            setattr(message, name, decode_value(fields[name]))
    for name, attribute in (TEXT_FIELDS | {"priority": "priority"}).items():
        if fields[name] is not None:
            setattr(message, attribute, fields[name])
    for name, attribute in TIME_FIELDS.items():
        if fields[name] is not None:
            # Proton takes seconds and truncates to milliseconds, so add half a millisecond against rounding errors.
            setattr(message, attribute, (fields[name] + 0.5) / 1000)
    message.properties = {name: decode_value(value) for name, value in fields["properties"].items()} or None
    message.annotations = {
        proton.symbol(key): decode_value(value) for key, value in fields["annotations"].items()
    } or None
    return message


def encode_body(message: proton.Message) -> Json:
    if message.body is None:
        return {"section": "none"}
    body = encode_value(message.body)
    if message.inferred and body["type"] in ("binary", "list"):
        return {"section": "data" if body["type"] == "binary" else "sequence", "value": body["value"]}
    return {"section": "value", "value": body}


def encode_id(value: Any) -> Json | None:
    if isinstance(value, int):
        return encode_value(proton.ulong(value))
    return None if value is None else encode_value(value)


def encode_message(message: proton.Message) -> Json:
    # Proton returns the symbol "None" for an absent symbol field.
    texts = {name: getattr(message, attribute) for name, attribute in TEXT_FIELDS.items()}
    return {
        **{name: text for name, text in texts.items() if not (isinstance(text, proton.symbol) and text == "None")},
        **{name: round(getattr(message, attribute) * 1000) or None for name, attribute in TIME_FIELDS.items()},
        "body": encode_body(message),
        "id": encode_id(message.id),
        "correlation_id": encode_id(message.correlation_id),
        "durable": message.durable,
        "priority": message.priority,
        "delivery_count": message.delivery_count,
        "properties": {name: encode_value(value) for name, value in (message.properties or {}).items()},
        "annotations": {str(key): encode_value(value) for key, value in (message.annotations or {}).items()},
    }
