apiVersion: v2
name: queueside
description: Queues, topics and permissions as Kubernetes resources, and a sidecar that gives any app pooled AMQP 1.0 over localhost
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecar containers are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [amqp, jms, rabbitmq, artemis, activemq, sidecar]
