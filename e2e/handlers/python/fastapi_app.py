"""A FastAPI push handler. An order's `sku` selects the response."""

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field

app = FastAPI()
deferred_skus: set[str] = set()


class Order(BaseModel):
    sku: str


class Envelope(BaseModel):
    """The JSON form of a message."""

    order: Order = Field(alias="json")
    properties: dict[str, str]


# The Endpoint's URL has no trailing slash, so FastAPI redirects every request.
@app.post("/orders/")
def price_order(order: Order) -> dict[str, int]:
    if order.sku in ("429", "503") and order.sku not in deferred_skus:
        deferred_skus.add(order.sku)
        raise HTTPException(int(order.sku), headers={"Retry-After": "1"})
    if order.sku == "missing":
        raise HTTPException(404)
    if order.sku == "crash":
        raise RuntimeError("the database is down")
    return {"cents": 450}


@app.post("/envelopes")
def describe_envelope(envelope: Envelope) -> dict[str, str | int]:
    return {"sku": envelope.order.sku, "noteLength": len(envelope.properties["note"])}
