# kubectl create secret generic main-admin --from-literal=username=… --from-literal=password=…
# Classic cannot create users at run time, so the sidecars share the credentials in main-login, which has the same keys.
apiVersion: queueside.dev/v1alpha1
kind: Broker
metadata:
  name: main
spec:
  type: ActiveMQClassic
  urls: ["amqp://activemq.messaging:5672"]
  clientSecretRef: {name: main-login}
  management:
    urls: ["http://activemq.messaging:8161"]
    origin: http://localhost:8161
    secretRef: {name: main-admin}
