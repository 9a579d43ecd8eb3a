// Receives orders from the queue `orders`, requests a price from `pricing`, and publishes each to `events`.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

type Order = { id: string; sku: string; quantity: number };

const sidecarUrl = process.env.QUEUESIDE_URL ?? "http://127.0.0.1:7070";

async function postJson(path: string, message: object): Promise<unknown> {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(sidecarUrl + path, { method: "POST", headers, body: JSON.stringify(message) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Returns the status that tells the sidecar how to settle the order. */
async function handleOrder(order: Order | null): Promise<number> {
  if (!order?.sku || !Number.isInteger(order.quantity)) return 400; // Dead-lettered.
  const price = await postJson("/v1/request/pricing", { sku: order.sku, quantity: order.quantity });
  const { totalCents } = price as { totalCents: number | null };
  if (totalCents === null) return 422; // Dead-lettered: unknown SKU.
  await postJson("/v1/send/events", { ...order, totalCents });
  return 204; // Acked.
}

createServer(async (request, response) => {
  const order = (await json(request).catch(() => null)) as Order | null;
  const status = await handleOrder(order).catch((error) => {
    console.error(error);
    return 500; // Redelivered later.
  });
  response.writeHead(status).end();
}).listen(Number(process.env.PORT ?? 8080), "127.0.0.1");
