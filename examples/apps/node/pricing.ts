// Replies to requests on the queue `pricing`. The HTTP response is the reply.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

type Item = { sku: string; quantity: number };

const unitPricesCents = new Map([
  ["tea", 450],
  ["coffee", 700],
]);

createServer(async (request, response) => {
  const item = (await json(request).catch(() => null)) as Item | null;
  if (!item || !Number.isInteger(item.quantity)) {
    response.writeHead(400).end(); // Dead-letters the request.
    return;
  }
  const unitPrice = unitPricesCents.get(item.sku);
  const totalCents = unitPrice === undefined ? null : unitPrice * item.quantity;
  response.writeHead(200, { "Content-Type": "application/json" }).end(JSON.stringify({ totalCents }));
}).listen(Number(process.env.PORT ?? 8080), "127.0.0.1");
