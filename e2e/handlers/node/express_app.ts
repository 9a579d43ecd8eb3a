// An Express push handler with default limits. An order's `sku` selects the response.

import express, { type Request, type Response } from "express";

type Order = { sku?: string };
/** The JSON form of a message. */
type Envelope = { json: Order; properties: { note: string } };

const deferredSkus = new Set<string>();

function priceOrder(request: Request<object, unknown, Order>, response: Response): void {
  const { sku } = request.body;
  if (sku === undefined) {
    response.status(422).json({ error: "sku is required" });
  } else if ((sku === "429" || sku === "503") && !deferredSkus.has(sku)) {
    deferredSkus.add(sku);
    response.set("Retry-After", "1").sendStatus(Number(sku));
  } else if (sku === "missing") {
    response.sendStatus(404);
  } else if (sku === "crash") {
    throw new Error("the database is down");
  } else {
    response.json({ cents: 450 });
  }
}

function describeEnvelope(request: Request<object, unknown, Envelope>, response: Response): void {
  response.json({ sku: request.body.json.sku, noteLength: request.body.properties.note.length });
}

express()
  .use(express.json())
  .post("/orders", priceOrder)
  .post("/envelopes", describeEnvelope)
  .listen(Number(process.env.PORT), "127.0.0.1");
