---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: brokers.queueside.dev
spec:
  group: queueside.dev
  names:
    categories:
    - queueside
    kind: Broker
    plural: brokers
    shortNames:
    - qsb
    singular: broker
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A message broker that queueside configures and connects to. queueside does not
          run the broker.
        properties:
          spec:
            description: >-
              A message broker that queueside configures and connects to. queueside does not
              run the broker.
            properties:
              allowUnsafe:
                description: "The accepted risks in the broker's own configuration. A resource that is exposed to a risk that is not listed is not Ready. Default: none."
                items:
                  description: A way in which a broker's own configuration can lose or expose messages.
                  enum:
                  - DeliveryRace
                  - AnonymousLogin
                  - OperatorPolicy
                  type: string
                maxItems: 16
                type: array
              amqp:
                description: With type AMQP, the broker's address syntax and conventions.
                properties:
                  duplicateIdProperty:
                    description: >-
                      The application property that the broker's duplicate detection reads. Setting
                      it enables Idempotency-Key.
                    maxLength: 255
                    minLength: 1
                    type: string
                  queueAddress:
                    description: "The address template for a queue. {name} is replaced with the queue's name. Default: {name}."
                    maxLength: 255
                    pattern: \{name\}
                    type: string
                  subscriptionAddress:
                    description: >-
                      The address template for a Shared subscription, which must already exist on the
                      broker. {name} is replaced with `<namespace>_<subscription name>`, and {topic}
                      with the topic's name. Without it, only PerPod subscriptions are supported.
                    maxLength: 255
                    pattern: \{name\}
                    type: string
                  temporaryPrefix:
                    description: "The address prefix of the broker's temporary queues. Replies are sent only to such addresses. Default: their addresses are plain UUIDs."
                    maxLength: 255
                    minLength: 1
                    type: string
                  terminusCapabilities:
                    default: true
                    description: >-
                      Whether links declare the capabilities queue, topic and temporary-queue, as JMS
                      clients do. Without them, a broker that creates addresses on demand may accept a
                      message without storing it.
                    type: boolean
                  textAsString:
                    default: false
                    description: >-
                      Whether text, JSON and XML bodies are sent as an AMQP string, which JMS clients
                      receive as a TextMessage.
                    type: boolean
                  topicAddress:
                    description: "The address template for a topic. {name} is replaced with the topic's name. Default: {name}."
                    maxLength: 255
                    pattern: \{name\}
                    type: string
                type: object
              clientSecretRef:
                description: "A Secret with the keys username and password that all sidecars use. Default: the operator creates a user for each Endpoint, where the broker supports that."
                properties:
                  name:
                    description: The name of a Secret in the namespace of this resource.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              features:
                description: "With type AMQP, the features that the broker supports. With ActiveMQClassic, those that its configuration enables: Delay (schedulerSupport) and Priority (prioritizedMessages)."
                items:
                  description: Something that an app can ask for and that not every broker has.
                  enum:
                  - Selectors
                  - Browse
                  - Transactions
                  - Delay
                  - Priority
                  - TimeToLive
                  - Groups
                  - DuplicateDetection
                  - UnroutableReported
                  type: string
                maxItems: 32
                type: array
              management:
                description: >-
                  The management API through which the operator configures the broker. Pods never
                  receive these settings.
                properties:
                  origin:
                    description: "The Origin header for Jolokia requests, which jolokia-access.xml must allow. Default: the origin of each URL."
                    maxLength: 512
                    type: string
                  secretRef:
                    description: A Secret with an administrator's credentials, in the keys username and password.
                    properties:
                      name:
                        description: The name of a Secret in the namespace of this resource.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                  tls:
                    description: "The certificates for https URLs. Default: the system's root certificates verify the broker."
                    properties:
                      secretRef:
                        description: >-
                          A Secret with the key ca.crt to verify the broker, and the keys tls.crt and
                          tls.key for mutual TLS.
                        properties:
                          name:
                            description: The name of a Secret in the namespace of this resource.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                    required:
                    - secretRef
                    type: object
                  urls:
                    description: "The URLs of RabbitMQ's management API or of Jolokia, without credentials. If each node stores its own configuration, list every node: the operator configures all that are active."
                    items:
                      maxLength: 512
                      pattern: ^https?://[^/@?#\s]+(/[^?#\s]*)?$
                      type: string
                    maxItems: 16
                    minItems: 1
                    type: array
                required:
                - urls
                - secretRef
                type: object
                x-kubernetes-validations:
                - fieldPath: .tls
                  message: requires https:// in every URL
                  rule: "!has(self.tls) || self.urls.all(url, url.startsWith('https:'))"
              tenants:
                description: "The other namespaces that may use this Broker. The first entry that matches a namespace applies. Default: none."
                items:
                  description: A set of namespaces that may use the Broker, with their restrictions.
                  properties:
                    namePrefix:
                      default: "{namespace}."
                      description: >-
                        The required prefix of these namespaces' queue and topic names on the broker.
                        {namespace} is replaced with the namespace, and must be followed by a character
                        that a namespace cannot contain, such as a dot.
                      maxLength: 100
                      type: string
                      x-kubernetes-validations:
                      - message: >-
                          must have a separator such as a dot after {namespace}, so that the names of two
                          namespaces cannot collide
                        rule: "!self.matches('[{]namespace[}]([-a-z0-9{]|$)')"
                    namespaceSelector:
                      description: >-
                        Selects the namespaces by their labels. An empty selector matches all
                        namespaces.
                      properties:
                        matchExpressions:
                          description: Requirements that must all be met.
                          items:
                            description: A requirement on the value of one label.
                            properties:
                              key:
                                description: The key of the label.
                                type: string
                              operator:
                                description: "How the label is tested: In, NotIn, Exists or DoesNotExist."
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                description: The values for the operators In and NotIn.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                          type: array
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: Labels that must all be present with these values.
                          type: object
                      type: object
                    queueLimits:
                      description: >-
                        The default and maximum limits of these namespaces' Queues and Topics. A higher
                        limit in a spec is lowered to these.
                      properties:
                        maxBytes:
                          description: The maximum total size of the messages in one queue, such as 10Gi.
                          minimum: 1
                          pattern: >-
                            ^([1-9][0-9]{0,17}|([1-9][0-9]{0,5}(\.[0-9]{1,3})?|0\.[1-9][0-9]{0,2})(k|Ki|M|Mi|G|Gi|T|Ti))$
                          x-kubernetes-int-or-string: true
                        maxMessages:
                          description: The maximum number of messages in one queue.
                          format: int64
                          minimum: 1
                          type: integer
                        messageTTL:
                          description: The maximum time that a message waits before it is dead-lettered, such as 24h.
                          maxLength: 32
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                            rule: >-
                              self != '' &&
                              self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
                      type: object
                    replyAnywhere:
                      default: false
                      description: >-
                        Whether these namespaces' Endpoints may set a reply.to that permits sending to
                        every queue on the broker.
                      type: boolean
                    shareLogin:
                      default: false
                      description: >-
                        Whether these namespaces' pods receive the credentials in clientSecretRef and
                        the Broker's client certificate.
                      type: boolean
                  required:
                  - namespaceSelector
                  type: object
                maxItems: 64
                type: array
              tls:
                description: "The certificates for amqps URLs. Default: the system's root certificates verify the broker."
                properties:
                  secretRef:
                    description: >-
                      A Secret with the key ca.crt to verify the broker, and the keys tls.crt and
                      tls.key for mutual TLS.
                    properties:
                      name:
                        description: The name of a Secret in the namespace of this resource.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                required:
                - secretRef
                type: object
              type:
                description: "The broker product: RabbitMQ, Artemis, ActiveMQClassic, or AMQP for any other AMQP 1.0 broker. Nothing is provisioned with type AMQP. Cannot be changed."
                enum:
                - RabbitMQ
                - Artemis
                - ActiveMQClassic
                - AMQP
                type: string
              urls:
                description: >-
                  The AMQP addresses, as `amqp://host:port` or `amqps://host:port`, without
                  credentials. A sidecar tries the next URL when one fails.
                items:
                  maxLength: 512
                  pattern: ^amqps?://[^/@?#\s]+/?$
                  type: string
                maxItems: 16
                minItems: 1
                type: array
              virtualHost:
                description: "With RabbitMQ, the virtual host, which must exist. With type AMQP, the hostname in the open frame. Default: \"/\". Cannot be changed."
                maxLength: 255
                minLength: 1
                type: string
            required:
            - type
            - urls
            type: object
            x-kubernetes-validations:
            - fieldPath: .type
              message: cannot be changed
              rule: self.type == oldSelf.type
            - fieldPath: .virtualHost
              message: cannot be changed
              rule: "(has(self.virtualHost) ? self.virtualHost : '/') == (has(oldSelf.virtualHost) ? oldSelf.virtualHost : '/')"
            - fieldPath: .management
              message: is not supported with type AMQP, which is not provisioned
              rule: self.type != 'AMQP' || !has(self.management)
            - fieldPath: .amqp
              message: is supported only with type AMQP
              rule: self.type == 'AMQP' || !has(self.amqp)
            - fieldPath: .features
              message: is supported only with types AMQP and ActiveMQClassic
              rule: >-
                self.type in ['AMQP', 'ActiveMQClassic'] || !has(self.features) ||
                size(self.features) == 0
            - fieldPath: .virtualHost
              message: is supported only with types RabbitMQ and AMQP
              rule: >-
                self.type in ['AMQP', 'RabbitMQ'] || !has(self.virtualHost) || self.virtualHost
                == '/'
            - fieldPath: .tls
              message: requires amqps:// in every URL
              rule: "!has(self.tls) || self.urls.all(url, url.startsWith('amqps:'))"
          status:
            default:
              observedGeneration: -1
            description: The state that the operator last observed.
            properties:
              conditions:
                description: >-
                  The Ready condition. If it is False, its message gives the cause and the
                  correction.
                items:
                  description: A Kubernetes status condition.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed between True and False.
                      format: date-time
                      type: string
                    message:
                      description: What is wrong and what to do.
                      type: string
                    observedGeneration:
                      default: 0
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause, as one CamelCase identifier.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: The type of the condition, which is always Ready.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              identity:
                description: >-
                  A digest of the id that the broker reports. Brokers with the same identity are
                  one broker, so their queue and topic names can conflict.
                type: string
              observedGeneration:
                description: >-
                  The metadata.generation that this status describes. It is -1 until the operator
                  has processed the resource.
                format: int64
                type: integer
              version:
                description: The version that the broker reports.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.queueside.dev
spec:
  group: queueside.dev
  names:
    categories:
    - queueside
    kind: Queue
    plural: queues
    shortNames:
    - qsq
    singular: queue
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.messages
      name: Messages
      type: integer
    - jsonPath: .status.consumers
      name: Consumers
      type: integer
    - jsonPath: .status.deadLetters
      name: Dead-Letters
      type: integer
    - jsonPath: .spec.brokerRef.name
      name: Broker
      priority: 1
      type: string
    - jsonPath: .status.address
      name: Address
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A durable queue on a Broker, with its limits and its dead-letter queue.
        properties:
          spec:
            description: A durable queue on a Broker, with its limits and its dead-letter queue.
            properties:
              address:
                description: "On Artemis, the address of the queue. Default: its name. Cannot be changed."
                maxLength: 200
                minLength: 1
                pattern: ^[^\x00-\x1f\x7f]+$
                type: string
              allow:
                description: "The permissions of other namespaces. Default: none."
                items:
                  description: The permissions of one other namespace.
                  properties:
                    namespace:
                      description: The namespace that gets the permissions. It must also be a tenant of the Broker.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    verbs:
                      description: >-
                        Any of send, request and receive, which are the lists in which its Endpoints
                        may use this resource, and bind, with which its Queues and Topics may list this
                        Topic in their bindings.
                      items:
                        description: An operation that a [`Grant`] permits.
                        enum:
                        - send
                        - request
                        - receive
                        - bind
                        type: string
                      maxItems: 4
                      minItems: 1
                      type: array
                  required:
                  - namespace
                  - verbs
                  type: object
                maxItems: 256
                type: array
              bindings:
                description: >-
                  The Topics whose messages are routed here. Bindings that other clients have
                  made are left unchanged.
                items:
                  description: A Topic whose messages are also routed to this resource.
                  properties:
                    namespace:
                      description: "The namespace of the Topic. A Topic in another namespace must grant the verb bind to this one. Default: the namespace of this resource."
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    selector:
                      description: "A JMS selector, such as \"region = 'EU'\". RabbitMQ supports one only with routing: Properties, and only with = and AND."
                      maxLength: 4096
                      minLength: 1
                      type: string
                    subjects:
                      description: "The subjects to match: patterns if the Topic has routing: Subject (default: all), and exact subjects if it has routing: Direct (required). The empty string matches messages without a subject."
                      items:
                        maxLength: 255
                        type: string
                      maxItems: 1024
                      type: array
                    topic:
                      description: The name of a Topic on the same Broker.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                  required:
                  - topic
                  type: object
                maxItems: 1024
                type: array
              brokerRef:
                description: The Broker on which it is provisioned. Cannot be changed.
                properties:
                  name:
                    description: The name of the Broker.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: "The namespace of the Broker. Default: the namespace of this resource."
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              deadLetterQueue:
                description: "The name of another Queue, in this namespace and on this Broker, that receives the dead letters. Default: the operator creates the queue `<name>.dlq`."
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
              deadLettering:
                default: Queue
                description: "Where failed messages go. Queue: to deadLetterQueue. Broker: wherever the broker's own configuration sends rejected messages, which may discard them. Never: they stay in the queue, and are redelivered without limit."
                enum:
                - Queue
                - Broker
                - Never
                type: string
              deletionPolicy:
                default: Retain
                description: "What happens when this resource is deleted. Retain: everything stays on the broker. Delete: the queue or topic is deleted with its messages, its subscriptions and its default dead-letter queue."
                enum:
                - Retain
                - Delete
                type: string
              maxBytes:
                description: "The maximum total size of waiting messages, such as 1Gi. Default: no limit."
                minimum: 1
                pattern: >-
                  ^([1-9][0-9]{0,17}|([1-9][0-9]{0,5}(\.[0-9]{1,3})?|0\.[1-9][0-9]{0,2})(k|Ki|M|Mi|G|Gi|T|Ti))$
                x-kubernetes-int-or-string: true
              maxDeliveries:
                default: 10
                description: >-
                  The number of times that a message is delivered to an application before it is
                  dead-lettered.
                format: int64
                maximum: 1000
                minimum: 1
                type: integer
              maxMessages:
                description: "The maximum number of waiting messages. Default: no limit."
                format: int64
                minimum: 1
                type: integer
              messageTTL:
                description: "How long a message may wait before it is dead-lettered, such as 24h. Default: no limit."
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                  rule: >-
                    self != '' &&
                    self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
              name:
                description: "The name on the broker. An existing queue or topic with this name is adopted, with its messages. Default: the tenant's namePrefix followed by metadata.name. Cannot be changed."
                maxLength: 200
                minLength: 1
                pattern: ^[^\x00-\x1f\x7f]+$
                type: string
              native:
                description: "Broker-specific settings, which are passed through unchanged: policy keys and x- arguments on RabbitMQ, address settings on Artemis."
                type: object
                x-kubernetes-preserve-unknown-fields: true
              queueType:
                description: "On RabbitMQ, the type of a new queue. Default: Quorum, and an existing queue of either type is adopted. Cannot be changed."
                enum:
                - Quorum
                - Classic
                type: string
              singleActiveConsumer:
                default: false
                description: >-
                  Whether only one consumer at a time receives messages, which preserves their
                  order across pods. Another takes over if it disconnects.
                type: boolean
              whenFull:
                default: Reject
                description: "What happens at maxMessages or maxBytes. Reject: new messages are rejected. DropOldest: the oldest messages are removed."
                enum:
                - Reject
                - DropOldest
                type: string
            required:
            - brokerRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .brokerRef
              message: cannot be changed
              rule: self.brokerRef == oldSelf.brokerRef
            - fieldPath: .name
              message: cannot be changed
              rule: >-
                has(self.name) == has(oldSelf.name) && (!has(self.name) || self.name ==
                oldSelf.name)
            - fieldPath: .name
              message: must not start with _qs., which is reserved for the names that queueside derives
              rule: "!has(self.name) || !self.name.startsWith('_qs.')"
            - fieldPath: .deadLetterQueue
              message: "requires deadLettering: Queue"
              rule: "!has(self.deadLetterQueue) || self.deadLettering == 'Queue'"
            - fieldPath: .messageTTL
              message: must be greater than zero
              rule: "!has(self.messageTTL) || self.messageTTL.matches('[1-9]')"
            - fieldPath: .queueType
              message: cannot be changed
              rule: "(has(self.queueType) ? self.queueType : 'Quorum') == (has(oldSelf.queueType) ? oldSelf.queueType : 'Quorum')"
            - fieldPath: .address
              message: cannot be changed
              rule: >-
                has(self.address) == has(oldSelf.address) && (!has(self.address) ||
                self.address == oldSelf.address)
            - fieldPath: .address
              message: must not start with _qs., which is reserved for the names that queueside derives
              rule: "!has(self.address) || !self.address.startsWith('_qs.')"
          status:
            default:
              observedGeneration: -1
            description: The state that the operator last observed.
            properties:
              address:
                description: >-
                  The address for clients without a sidecar. It is set when the queue or topic
                  exists on the broker.
                type: string
              conditions:
                description: >-
                  The Ready condition. If it is False, its message gives the cause and the
                  correction.
                items:
                  description: A Kubernetes status condition.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed between True and False.
                      format: date-time
                      type: string
                    message:
                      description: What is wrong and what to do.
                      type: string
                    observedGeneration:
                      default: 0
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause, as one CamelCase identifier.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: The type of the condition, which is always Ready.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              consumers:
                description: The number of attached consumers.
                format: int64
                minimum: 0
                type: integer
              deadLetters:
                description: The number of messages in the dead-letter queue.
                format: int64
                minimum: 0
                type: integer
              hasGrantedBindings:
                description: >-
                  Whether it may have bindings between namespaces, which are removed when it is
                  deleted.
                type: boolean
              messages:
                description: The details of the cause, and how to correct an error.
                format: int64
                minimum: 0
                type: integer
              name:
                description: The name on the broker. It never changes after it is set.
                type: string
              observedGeneration:
                description: >-
                  The metadata.generation that this status describes. It is -1 until the operator
                  has processed the resource.
                format: int64
                type: integer
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - fieldPath: .spec.deadLetterQueue
          message: must not be this Queue itself
          rule: "!has(self.spec.deadLetterQueue) || self.spec.deadLetterQueue != self.metadata.name"
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: topics.queueside.dev
spec:
  group: queueside.dev
  names:
    categories:
    - queueside
    kind: Topic
    plural: topics
    shortNames:
    - qst
    singular: topic
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.messages
      name: Messages
      type: integer
    - jsonPath: .status.consumers
      name: Consumers
      type: integer
    - jsonPath: .status.deadLetters
      name: Dead-Letters
      type: integer
    - jsonPath: .spec.brokerRef.name
      name: Broker
      priority: 1
      type: string
    - jsonPath: .status.address
      name: Address
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A topic on a Broker. Each subscription gets a copy of each message, and the
          limits apply to each.
        properties:
          spec:
            description: >-
              A topic on a Broker. Each subscription gets a copy of each message, and the
              limits apply to each.
            properties:
              allow:
                description: "The permissions of other namespaces. Default: none."
                items:
                  description: The permissions of one other namespace.
                  properties:
                    namespace:
                      description: The namespace that gets the permissions. It must also be a tenant of the Broker.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    verbs:
                      description: >-
                        Any of send, request and receive, which are the lists in which its Endpoints
                        may use this resource, and bind, with which its Queues and Topics may list this
                        Topic in their bindings.
                      items:
                        description: An operation that a [`Grant`] permits.
                        enum:
                        - send
                        - request
                        - receive
                        - bind
                        type: string
                      maxItems: 4
                      minItems: 1
                      type: array
                  required:
                  - namespace
                  - verbs
                  type: object
                maxItems: 256
                type: array
              bindings:
                description: >-
                  The Topics whose messages are routed here. Bindings that other clients have
                  made are left unchanged.
                items:
                  description: A Topic whose messages are also routed to this resource.
                  properties:
                    namespace:
                      description: "The namespace of the Topic. A Topic in another namespace must grant the verb bind to this one. Default: the namespace of this resource."
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    selector:
                      description: "A JMS selector, such as \"region = 'EU'\". RabbitMQ supports one only with routing: Properties, and only with = and AND."
                      maxLength: 4096
                      minLength: 1
                      type: string
                    subjects:
                      description: "The subjects to match: patterns if the Topic has routing: Subject (default: all), and exact subjects if it has routing: Direct (required). The empty string matches messages without a subject."
                      items:
                        maxLength: 255
                        type: string
                      maxItems: 1024
                      type: array
                    topic:
                      description: The name of a Topic on the same Broker.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                  required:
                  - topic
                  type: object
                maxItems: 1024
                type: array
              brokerRef:
                description: The Broker on which it is provisioned. Cannot be changed.
                properties:
                  name:
                    description: The name of the Broker.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: "The namespace of the Broker. Default: the namespace of this resource."
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              deadLetterQueue:
                description: "The name of another Queue, in this namespace and on this Broker, that receives the dead letters. Default: the operator creates the queue `<name>.dlq`."
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
              deadLettering:
                default: Queue
                description: "Where failed messages go. Queue: to deadLetterQueue. Broker: wherever the broker's own configuration sends rejected messages, which may discard them. Never: they stay in the queue, and are redelivered without limit."
                enum:
                - Queue
                - Broker
                - Never
                type: string
              deletionPolicy:
                default: Retain
                description: "What happens when this resource is deleted. Retain: everything stays on the broker. Delete: the queue or topic is deleted with its messages, its subscriptions and its default dead-letter queue."
                enum:
                - Retain
                - Delete
                type: string
              maxBytes:
                description: "The maximum total size of waiting messages, such as 1Gi. Default: no limit."
                minimum: 1
                pattern: >-
                  ^([1-9][0-9]{0,17}|([1-9][0-9]{0,5}(\.[0-9]{1,3})?|0\.[1-9][0-9]{0,2})(k|Ki|M|Mi|G|Gi|T|Ti))$
                x-kubernetes-int-or-string: true
              maxDeliveries:
                default: 10
                description: >-
                  The number of times that a message is delivered to an application before it is
                  dead-lettered.
                format: int64
                maximum: 1000
                minimum: 1
                type: integer
              maxMessages:
                description: "The maximum number of waiting messages. Default: no limit."
                format: int64
                minimum: 1
                type: integer
              messageTTL:
                description: "How long a message may wait before it is dead-lettered, such as 24h. Default: no limit."
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                  rule: >-
                    self != '' &&
                    self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
              name:
                description: "The name on the broker. An existing queue or topic with this name is adopted, with its messages. Default: the tenant's namePrefix followed by metadata.name. Cannot be changed."
                maxLength: 200
                minLength: 1
                pattern: ^[^\x00-\x1f\x7f]+$
                type: string
              native:
                description: "Broker-specific settings, which are passed through unchanged: policy keys and x- arguments on RabbitMQ, address settings on Artemis."
                type: object
                x-kubernetes-preserve-unknown-fields: true
              routing:
                default: Properties
                description: "How subscriptions filter messages. Properties: by selector. Subject: by subject pattern. Direct: by exact subject. Fanout: not at all. Cannot be changed."
                enum:
                - Properties
                - Subject
                - Direct
                - Fanout
                type: string
                x-kubernetes-validations:
                - message: cannot be changed
                  rule: self == oldSelf
              singleActiveConsumer:
                default: false
                description: >-
                  Whether only one consumer at a time receives messages, which preserves their
                  order across pods. Another takes over if it disconnects.
                type: boolean
              whenFull:
                default: Reject
                description: "What happens at maxMessages or maxBytes. Reject: new messages are rejected. DropOldest: the oldest messages are removed."
                enum:
                - Reject
                - DropOldest
                type: string
            required:
            - brokerRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .brokerRef
              message: cannot be changed
              rule: self.brokerRef == oldSelf.brokerRef
            - fieldPath: .name
              message: cannot be changed
              rule: >-
                has(self.name) == has(oldSelf.name) && (!has(self.name) || self.name ==
                oldSelf.name)
            - fieldPath: .name
              message: must not start with _qs., which is reserved for the names that queueside derives
              rule: "!has(self.name) || !self.name.startsWith('_qs.')"
            - fieldPath: .deadLetterQueue
              message: "requires deadLettering: Queue"
              rule: "!has(self.deadLetterQueue) || self.deadLettering == 'Queue'"
            - fieldPath: .messageTTL
              message: must be greater than zero
              rule: "!has(self.messageTTL) || self.messageTTL.matches('[1-9]')"
            - fieldPath: .name
              message: must not end in .dlq, which is reserved for dead-letter queues
              rule: "!has(self.name) || !self.name.endsWith('.dlq')"
          status:
            default:
              observedGeneration: -1
            description: The state that the operator last observed.
            properties:
              address:
                description: >-
                  The address for clients without a sidecar. It is set when the queue or topic
                  exists on the broker.
                type: string
              conditions:
                description: >-
                  The Ready condition. If it is False, its message gives the cause and the
                  correction.
                items:
                  description: A Kubernetes status condition.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed between True and False.
                      format: date-time
                      type: string
                    message:
                      description: What is wrong and what to do.
                      type: string
                    observedGeneration:
                      default: 0
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause, as one CamelCase identifier.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: The type of the condition, which is always Ready.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              consumers:
                description: The number of attached consumers.
                format: int64
                minimum: 0
                type: integer
              deadLetters:
                description: The number of messages in the dead-letter queue.
                format: int64
                minimum: 0
                type: integer
              hasGrantedBindings:
                description: >-
                  Whether it may have bindings between namespaces, which are removed when it is
                  deleted.
                type: boolean
              messages:
                description: The details of the cause, and how to correct an error.
                format: int64
                minimum: 0
                type: integer
              name:
                description: The name on the broker. It never changes after it is set.
                type: string
              observedGeneration:
                description: >-
                  The metadata.generation that this status describes. It is -1 until the operator
                  has processed the resource.
                format: int64
                type: integer
              retainedSubscriptions:
                description: >-
                  The subscriptions that no Endpoint in this cluster lists, as namespace/name.
                  They keep accumulating messages. To delete some, list them, separated by commas, in
                  the annotation queueside.dev/delete-subscriptions.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: endpoints.queueside.dev
spec:
  group: queueside.dev
  names:
    categories:
    - queueside
    kind: Endpoint
    plural: endpoints
    shortNames:
    - qse
    singular: endpoint
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.secret
      name: Secret
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          The queues and topics that one application sends to and receives from. Its pods
          cannot use any others.
        properties:
          spec:
            description: >-
              The queues and topics that one application sends to and receives from. Its pods
              cannot use any others.
            properties:
              credentials:
                description: >-
                  The application's own credentials, for brokers on which the operator cannot or
                  should not create a user.
                items:
                  description: The application's own credentials for one Broker.
                  properties:
                    brokerRef:
                      description: The Broker that the credentials are for.
                      properties:
                        name:
                          description: The name of the Broker.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        namespace:
                          description: "The namespace of the Broker. Default: the namespace of this resource."
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - name
                      type: object
                    secretRef:
                      description: >-
                        A Secret with the keys username and password, or tls.crt and tls.key, or both
                        pairs.
                      properties:
                        name:
                          description: The name of a Secret in the namespace of this resource.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required:
                      - name
                      type: object
                  required:
                  - brokerRef
                  - secretRef
                  type: object
                maxItems: 16
                type: array
              pool:
                description: The limits of the sidecar's pools. They apply to each broker separately.
                properties:
                  acquireTimeout:
                    description: "How long a request waits for a connection, a session, a reply queue or capacity in publishWindow. Default: 5s."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
                  idleTimeout:
                    description: "How long a session or reply queue above the pool's size stays open while idle. With 0s it is closed when it is released. Default: 30s."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
                  publishWindow:
                    description: "The maximum number of unconfirmed messages for each destination. Default: 256."
                    format: int64
                    maximum: 65536
                    minimum: 1
                    type: integer
                  replyQueues:
                    description: The pool of temporary queues that receive replies.
                    properties:
                      max:
                        description: "The maximum number of reply queues. Default: 256, or size if that is higher."
                        format: int64
                        maximum: 65536
                        minimum: 1
                        type: integer
                      requestsPerQueue:
                        description: "The maximum number of concurrent requests that share one reply queue. Default: 1."
                        format: int64
                        maximum: 65536
                        minimum: 1
                        type: integer
                      size:
                        description: "The number of reply queues that are created in advance. Default: 4, or max if that is lower."
                        format: int64
                        maximum: 65536
                        minimum: 0
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .size
                      message: must not be greater than max
                      rule: "!has(self.size) || !has(self.max) || self.size <= self.max"
                  sessions:
                    description: The pool of AMQP sessions that sends and requests share.
                    properties:
                      max:
                        description: "The maximum number of sessions. Default: 16, or size if that is higher."
                        format: int64
                        maximum: 1024
                        minimum: 1
                        type: integer
                      size:
                        description: "The number of sessions that stay open while idle. Default: 2, or max if that is lower."
                        format: int64
                        maximum: 1024
                        minimum: 0
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .size
                      message: must not be greater than max
                      rule: "!has(self.size) || !has(self.max) || self.size <= self.max"
                type: object
              receive:
                description: >-
                  The queues and topics from which the application receives messages, by pull or
                  by push.
                items:
                  description: A queue or topic from which the application receives messages.
                  properties:
                    as:
                      description: "The name of this entry in the sidecar's URLs. Default: the name of the Queue or Topic."
                      maxLength: 253
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9._]*$
                      type: string
                    deadLetters:
                      default: false
                      description: >-
                        Whether to receive the dead letters of the queue or topic instead of its
                        messages. Dead letters can be acknowledged, but not rejected.
                      type: boolean
                    lease:
                      description: "How long the application has to settle a pulled message, unless it asks for another duration. A pushed message has push.timeout instead. Default: 30s."
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                        rule: >-
                          self != '' &&
                          self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
                    namespace:
                      description: "The namespace of the Queue or Topic. Default: the namespace of the Endpoint."
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    noLocal:
                      default: false
                      description: Whether to skip the messages that this Endpoint sent to the topic.
                      type: boolean
                    prefetch:
                      description: "The number of messages that the sidecar fetches before the application asks for them. Default: adjusted to the rate of consumption."
                      format: int64
                      maximum: 65536
                      minimum: 1
                      type: integer
                    push:
                      description: "Makes the sidecar POST each message to the application. Default: the application pulls messages."
                      properties:
                        concurrency:
                          description: >-
                            The number of concurrent requests to the handler. It grows from min to max
                            while messages are waiting. A max of 1 preserves order within the pod.
                          properties:
                            max:
                              default: 1
                              description: The concurrency limit under load.
                              format: int64
                              maximum: 4096
                              minimum: 1
                              type: integer
                            min:
                              default: 1
                              description: The concurrency limit while idle.
                              format: int64
                              maximum: 4096
                              minimum: 1
                              type: integer
                          type: object
                          x-kubernetes-validations:
                          - fieldPath: .min
                            message: must not be greater than max
                            rule: self.min <= self.max
                        errorUrl:
                          description: The URL of a handler in the pod that is notified of each failed delivery.
                          maxLength: 2048
                          type: string
                          x-kubernetes-validations:
                          - message: >-
                              must be a local URL, such as http://127.0.0.1:8080/path or
                              unix:/run/app.sock:/path
                            rule: >-
                              self.matches(r'^(http://(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?([/?].*)?|unix:/[^:]+(:/.*)?)$')
                        format:
                          default: Raw
                          description: "Raw: the request's body is the message's body, and its other fields are headers. Json: the request's body is the JSON form of the message, which no header limit of the handler's server applies to."
                          enum:
                          - Raw
                          - Json
                          type: string
                        headers:
                          additionalProperties:
                            maxLength: 4096
                            pattern: ^[ -~]*$
                            type: string
                          description: >-
                            Headers to set on every request to url and errorUrl, such as Host. The headers
                            Queueside-* and those that frame a request, such as Content-Length, cannot be set.
                          maxProperties: 32
                          type: object
                        timeout:
                          default: 30s
                          description: How long the handler may take to respond before the delivery counts as failed.
                          maxLength: 32
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                            rule: >-
                              self != '' &&
                              self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
                        transacted:
                          default: false
                          description: >-
                            Whether the acknowledgement and the messages that the handler sends are
                            committed in one transaction.
                          type: boolean
                        url:
                          description: "The URL of the application's handler, which must be in the pod: `http://127.0.0.1:8080/path` or `unix:/run/app.sock:/path`."
                          maxLength: 2048
                          type: string
                          x-kubernetes-validations:
                          - message: >-
                              must be a local URL, such as http://127.0.0.1:8080/path or
                              unix:/run/app.sock:/path
                            rule: >-
                              self.matches(r'^(http://(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?([/?].*)?|unix:/[^:]+(:/.*)?)$')
                      required:
                      - url
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .timeout
                        message: must be greater than zero
                        rule: self.timeout.matches('[1-9]')
                    queue:
                      description: The name of a Queue resource. Set either queue or topic.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    reply:
                      description: The addresses to which the application may send replies.
                      properties:
                        queues:
                          description: Additional queues that replies may be sent to, by their names under send.
                          items:
                            maxLength: 253
                            type: string
                          maxItems: 64
                          type: array
                        to:
                          description: "None: no replies. Endpoints: the Endpoints that list this queue or topic under request. Temporary: also the temporary queues of other clients. Anywhere: any queue. Default: Endpoints for a queue, None for a topic and for dead letters."
                          enum:
                          - None
                          - Endpoints
                          - Temporary
                          - Anywhere
                          type: string
                      type: object
                    retry:
                      description: The exponential backoff before a failed message is redelivered.
                      properties:
                        initial:
                          description: "The delay after the first failure. Default: 1s, or max if that is lower."
                          maxLength: 32
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                            rule: >-
                              self != '' &&
                              self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
                        max:
                          description: "The maximum delay. Default: 1m, or initial if that is higher."
                          maxLength: 32
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                            rule: >-
                              self != '' &&
                              self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
                        ordered:
                          description: "Whether the pushed messages that are ordered behind a failed one, by concurrency.max: 1 or by their group, wait for its retry. With false, they overtake it. Default: true."
                          type: boolean
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .initial
                        message: must not be greater than max
                        rule: "!has(self.initial) || !has(self.max) || timestamp(self.initial.contains('d') ? int(self.initial.find('[0-9]+')) * 86400 : 0) + duration('0s' + self.initial.substring(self.initial.indexOf('d') + 1)) <= timestamp(self.max.contains('d') ? int(self.max.find('[0-9]+')) * 86400 : 0) + duration('0s' + self.max.substring(self.max.indexOf('d') + 1))"
                    selector:
                      description: >-
                        A JMS selector, such as "region = 'EU'". RabbitMQ supports one only on a topic,
                        and only with = and AND.
                      maxLength: 4096
                      minLength: 1
                      type: string
                    subscription:
                      description: The settings of the subscription to the topic.
                      properties:
                        deletionPolicy:
                          default: Retain
                          description: "What happens when no Endpoint lists the subscription any more. Retain: it keeps accumulating messages. Delete: it is deleted with its messages."
                          enum:
                          - Retain
                          - Delete
                          type: string
                        mode:
                          default: Shared
                          description: "Shared: one durable queue, and each message goes to one replica. PerPod: each replica receives every message, but only while it is connected."
                          enum:
                          - Shared
                          - PerPod
                          type: string
                        name:
                          description: "The name of the subscription. Entries in one namespace with the same topic and name share it. Default: the name of the Endpoint."
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        singleActiveConsumer:
                          default: false
                          description: >-
                            Whether only one replica at a time receives messages, which preserves their
                            order across pods. Another takes over if it disconnects.
                          type: boolean
                        subjects:
                          description: "For a Topic with routing: Subject, the subject patterns to match. A pattern is words separated by dots, where * matches one word and # matches zero or more. Default: all subjects. With routing: Direct, the exact subjects, which are required. The empty string matches messages without a subject."
                          items:
                            maxLength: 255
                            pattern: ^(([*#]|[^.*#]+)(\.([*#]|[^.*#]+))*)?$
                            type: string
                          maxItems: 64
                          type: array
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .mode
                        message: "PerPod is not durable, so it cannot be combined with name, singleActiveConsumer or deletionPolicy: Delete"
                        rule: >-
                          self.mode == 'Shared' || (!has(self.name) && !self.singleActiveConsumer &&
                          self.deletionPolicy == 'Retain')
                    topic:
                      description: The name of a Topic resource. Set either queue or topic.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                  type: object
                  x-kubernetes-validations:
                  - message: must set exactly one of queue and topic
                    rule: has(self.queue) != has(self.topic)
                  - fieldPath: .subscription
                    message: requires topic, and cannot be combined with deadLetters
                    rule: "!has(self.subscription) || (has(self.topic) && !self.deadLetters)"
                  - fieldPath: .noLocal
                    message: "requires topic, and cannot be combined with deadLetters: on a queue it would discard the application's own messages"
                    rule: "!self.noLocal || (has(self.topic) && !self.deadLetters)"
                  - fieldPath: .lease
                    message: must be greater than zero and at most 12h
                    rule: "!has(self.lease) || (self.lease.matches('[1-9]') && timestamp(self.lease.contains('d') ? int(self.lease.find('[0-9]+')) * 86400 : 0) + duration('0s' + self.lease.substring(self.lease.indexOf('d') + 1)) <= timestamp('12h'.contains('d') ? int('12h'.find('[0-9]+')) * 86400 : 0) + duration('0s' + '12h'.substring('12h'.indexOf('d') + 1)))"
                maxItems: 256
                type: array
                x-kubernetes-validations:
                - message: "has two entries with the same name: rename one with `as`"
                  rule: "size(self) > 64 || self.all(a, self.exists_one(b, (has(a.__as__) ? a.__as__ : has(a.queue) ? a.queue : has(a.topic) ? a.topic : '') == (has(b.__as__) ? b.__as__ : has(b.queue) ? b.queue : has(b.topic) ? b.topic : '')))"
              request:
                description: >-
                  The queues and topics to which the application sends requests that expect a
                  reply.
                items:
                  description: A queue or topic to which the application sends requests.
                  properties:
                    as:
                      description: "The name of this entry in the sidecar's URLs. Default: the name of the Queue or Topic."
                      maxLength: 253
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9._]*$
                      type: string
                    namespace:
                      description: "The namespace of the Queue or Topic. Default: the namespace of the Endpoint."
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    persistent:
                      default: true
                      description: >-
                        Whether the broker stores the requests durably. If false, a broker restart may
                        lose them.
                      type: boolean
                    queue:
                      description: The name of a Queue resource. Set either queue or topic.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    replyAddress:
                      default: Private
                      description: "The reply-to address of a request. Private: an address that only this Endpoint's responders can send to. Queue: the address of the reply queue itself, which RabbitMQ's AMQP 0-9-1 responders require."
                      enum:
                      - Private
                      - Queue
                      type: string
                    timeout:
                      default: 30s
                      description: >-
                        How long the sidecar waits for a reply, unless the request sets its own
                        timeout. The request message does not expire.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 500ms, 30s, 5m, 1h30m or 7d
                        rule: >-
                          self != '' &&
                          self.matches('^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$')
                    topic:
                      description: The name of a Topic resource. Set either queue or topic.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                  type: object
                  x-kubernetes-validations:
                  - message: must set exactly one of queue and topic
                    rule: has(self.queue) != has(self.topic)
                  - fieldPath: .timeout
                    message: must be greater than zero
                    rule: self.timeout.matches('[1-9]')
                maxItems: 256
                type: array
                x-kubernetes-validations:
                - message: "has two entries with the same name: rename one with `as`"
                  rule: "size(self) > 64 || self.all(a, self.exists_one(b, (has(a.__as__) ? a.__as__ : has(a.queue) ? a.queue : has(a.topic) ? a.topic : '') == (has(b.__as__) ? b.__as__ : has(b.queue) ? b.queue : has(b.topic) ? b.topic : '')))"
              secretTemplate:
                description: >-
                  The labels and annotations of the Secret that the operator writes for this
                  Endpoint.
                properties:
                  annotations:
                    additionalProperties:
                      maxLength: 1024
                      type: string
                    description: The annotations to add to the Secret.
                    maxProperties: 48
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        a key must be a name of at most 63 characters with an optional DNS prefix, such
                        as example.com/team
                      rule: >-
                        self.all(key,
                        key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') &&
                        key.indexOf('/') <= 253)
                    - message: a key must not start with queueside.dev/, which the operator uses
                      rule: self.all(key, !key.startsWith('queueside.dev/'))
                  labels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      type: string
                    description: The labels to add to the Secret.
                    maxProperties: 48
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        a key must be a name of at most 63 characters with an optional DNS prefix, such
                        as example.com/team
                      rule: >-
                        self.all(key,
                        key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') &&
                        key.indexOf('/') <= 253)
                    - message: a key must not start with queueside.dev/, which the operator uses
                      rule: self.all(key, !key.startsWith('queueside.dev/'))
                type: object
              send:
                description: The queues and topics to which the application sends one-way messages.
                items:
                  description: A queue or topic to which the application sends one-way messages.
                  properties:
                    as:
                      description: "The name of this entry in the sidecar's URLs. Default: the name of the Queue or Topic."
                      maxLength: 253
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9._]*$
                      type: string
                    confirm:
                      default: true
                      description: >-
                        Whether a send waits for the broker's confirmation. If false, it succeeds when
                        the message is written, and the message can be lost without an error.
                      type: boolean
                    namespace:
                      description: "The namespace of the Queue or Topic. Default: the namespace of the Endpoint."
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    persistent:
                      default: true
                      description: >-
                        Whether the broker stores the messages durably. If false, a broker restart may
                        lose them.
                      type: boolean
                    queue:
                      description: The name of a Queue resource. Set either queue or topic.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    topic:
                      description: The name of a Topic resource. Set either queue or topic.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                  type: object
                  x-kubernetes-validations:
                  - message: must set exactly one of queue and topic
                    rule: has(self.queue) != has(self.topic)
                maxItems: 256
                type: array
                x-kubernetes-validations:
                - message: "has two entries with the same name: rename one with `as`"
                  rule: "size(self) > 64 || self.all(a, self.exists_one(b, (has(a.__as__) ? a.__as__ : has(a.queue) ? a.queue : has(a.topic) ? a.topic : '') == (has(b.__as__) ? b.__as__ : has(b.queue) ? b.queue : has(b.topic) ? b.topic : '')))"
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state that the operator last observed.
            properties:
              brokers:
                description: >-
                  The Brokers on which the Endpoint may have objects to remove when it is
                  deleted, as namespace/name.
                items:
                  type: string
                type: array
              conditions:
                description: >-
                  The Ready condition. If it is False, its message gives the cause and the
                  correction.
                items:
                  description: A Kubernetes status condition.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed between True and False.
                      format: date-time
                      type: string
                    message:
                      description: What is wrong and what to do.
                      type: string
                    observedGeneration:
                      default: 0
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause, as one CamelCase identifier.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: The type of the condition, which is always Ready.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                description: >-
                  The metadata.generation that this status describes. It is -1 until the operator
                  has processed the resource.
                format: int64
                type: integer
              rotation:
                description: >-
                  The value of the annotation queueside.dev/rotate for which the current
                  passwords were generated.
                type: string
              secret:
                description: The name of the Secret that contains the sidecar config.
                type: string
              subscriptions:
                description: The Endpoint's Shared subscriptions.
                items:
                  description: A Shared subscription that the Endpoint has on a broker.
                  properties:
                    broker:
                      description: The Broker, as namespace/name.
                      type: string
                    deletionPolicy:
                      description: What happens to the subscription when the Endpoint no longer lists it.
                      enum:
                      - Retain
                      - Delete
                      type: string
                    name:
                      description: The name of the subscription.
                      type: string
                    queue:
                      description: The name of the subscription's queue on the broker.
                      type: string
                    topic:
                      description: The Topic, as namespace/name.
                      type: string
                    topicName:
                      description: The name of the topic on the broker.
                      type: string
                  required:
                  - topic
                  - name
                  - broker
                  - topicName
                  - queue
                  - deletionPolicy
                  type: object
                type: array
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be at most 63 characters, because it is used as a label value
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
