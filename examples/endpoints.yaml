# Each Endpoint lists what one application may do.
# A pod selects its Endpoint with a label such as `queueside.dev/endpoint: checkout`.
apiVersion: queueside.dev/v1alpha1
kind: Endpoint
metadata:
  name: checkout
spec:
  send:
    - queue: orders
  request:
    - queue: pricing
  receive:
    - topic: order-events
      as: events
---
apiVersion: queueside.dev/v1alpha1
kind: Endpoint
metadata:
  name: warehouse
spec:
  send:
    - topic: order-events
      as: events
  receive:
    - queue: orders
    - queue: pricing
    - topic: order-events
      as: events
