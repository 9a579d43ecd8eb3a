# The Endpoints of the two example applications. They are the same for all three languages.
apiVersion: queueside.dev/v1alpha1
kind: Endpoint
metadata:
  name: orders
spec:
  receive:
    - queue: orders
      push:
        url: http://127.0.0.1:8080/orders
        concurrency: {min: 1, max: 8}
  request:
    - queue: pricing
      timeout: 10s
  send:
    - topic: order-events
      as: events
---
apiVersion: queueside.dev/v1alpha1
kind: Endpoint
metadata:
  name: pricing
spec:
  receive:
    - queue: pricing
      push:
        url: http://127.0.0.1:8080/price
        concurrency: {min: 1, max: 8}
