# kubectl create secret generic main-admin --from-literal=username=… --from-literal=password=…
apiVersion: queueside.dev/v1alpha1
kind: Broker
metadata:
  name: main
spec:
  type: RabbitMQ
  urls: ["amqp://rabbitmq.messaging:5672"]
  management:
    urls: ["http://rabbitmq.messaging:15672"]
    secretRef: {name: main-admin}
