# The oldest supported RabbitMQ release, which QUEUESIDE_RABBITMQ_VERSION=4.1 selects.
channels: [conda-forge, nodefaults]
dependencies:
  - rabbitmq-server=4.1
