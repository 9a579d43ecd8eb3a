# The broker needs one acceptor for AMQP, with remotingThreads=1: see docs/artemis.md.
# kubectl create secret generic main-admin --from-literal=username=… --from-literal=password=…
apiVersion: queueside.dev/v1alpha1
kind: Broker
metadata:
  name: main
spec:
  type: Artemis
  urls: ["amqp://artemis.messaging:5672"]
  management:
    urls: ["http://artemis.messaging:8161"]
    secretRef: {name: main-admin}
    origin: http://localhost # the one that a new broker's jolokia-access.xml allows
