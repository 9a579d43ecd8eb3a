# These need a Broker named `main` in the same namespace; brokers/ has one for each type.
apiVersion: queueside.dev/v1alpha1
kind: Queue
metadata:
  name: orders
spec:
  brokerRef: {name: main}
  maxDeliveries: 5
---
apiVersion: queueside.dev/v1alpha1
kind: Queue
metadata:
  name: pricing
spec:
  brokerRef: {name: main}
---
apiVersion: queueside.dev/v1alpha1
kind: Topic
metadata:
  name: order-events
spec:
  brokerRef: {name: main}
