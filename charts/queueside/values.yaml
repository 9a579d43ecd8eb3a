# The registry that holds the operator and sidecar images, such as registry.example.com/messaging. Required, unless
# operator.image and sidecar.image are both set.
registry: ""
# The tag of both images. Default: the chart's appVersion.
tag: ""

# The namespaces whose resources and pods this installation serves. Default: all.
watchNamespaces: []
# Part of every broker user's name, so that two clusters can share a broker. Default: derived from the cluster.
installation: ""
# The address family of pod IPs: IPv4 or IPv6.
ipFamily: IPv4

crds:
  # Set to false for a second installation in the same cluster.
  install: true

rbac:
  # Lets the built-in role view read queueside's resources, and edit and admin write Queues, Topics and Endpoints.
  aggregate: true
  # With aggregate, also lets the built-in role admin write Brokers. A Broker makes the operator send requests to any
  # URL. To grant that to specific users instead, bind the chart's ClusterRole <name>-broker-admin.
  namespaceAdminsManageBrokers: false

operator:
  # A full image reference. Overrides registry and tag.
  image: ""
  imagePullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  imagePullSecrets: []
  replicas: 2
  logLevel: info
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  # Additional flags for `queueside-operator run`, and additional environment variables.
  args: []
  env: []
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # Default: the replicas prefer different nodes.
  affinity: {}
  # Uses the node's network, for a control plane that cannot reach pod addresses, such as EKS with an overlay network.
  # Each replica then needs its own node.
  hostNetwork: false
  # The port of /metrics and /healthz.
  adminPort: 8080

injector:
  # Default: 10250, because the default firewall of a private GKE cluster lets the control plane reach only that port
  # and 443. With operator.hostNetwork: 9443, because the kubelet has 10250. EKS on Fargate needs another port too.
  port: null
  timeoutSeconds: 10

# Defaults for injected sidecars. A pod's annotations override resources, logLevel and env. The injector adjusts the
# resources to the namespace's LimitRanges and ResourceQuotas, and to a Guaranteed pod.
sidecar:
  image: ""
  imagePullPolicy: IfNotPresent
  # Names of Secrets, which must exist in each app's namespace.
  imagePullSecrets: []
  logLevel: info
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    # The sidecar stays within this limit. Below 256Mi, it lowers its body limit to fit: 3Mi at 64Mi.
    limits: {memory: 256Mi}
  # Environment variables in the format of a container's env, such as OTEL_EXPORTER_OTLP_ENDPOINT.
  env: []

# podMonitor and prometheusRule need the Prometheus operator's CRDs.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard loader.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
