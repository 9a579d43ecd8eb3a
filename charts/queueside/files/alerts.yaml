groups:
  - name: queueside
    rules:
      - alert: QueuesidePoolExhausted
        expr: sum by (namespace, pod, destination) (rate(queueside_messages_total{outcome="busy"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is rejecting requests to {{ $labels.destination }} with 429."
          description: Requests timed out waiting for a session, a reply queue or the publish window. Increase the Endpoint's pool limits, or check the latency of the broker and the responder.
      - alert: QueuesideBrokerUnreachable
        expr: count by (namespace, broker) (queueside_broker_connected == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} sidecars in {{ $labels.namespace }} cannot reach the broker {{ $labels.broker }}."
          description: The sidecar's log line "broker unreachable" has the cause.
      - alert: QueuesideListenerPaused
        # A paused listener probes the app periodically. The average keeps a probe from resetting the alert.
        expr: avg by (namespace, pod, destination) (avg_over_time(queueside_listener_paused[2m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is not consuming from {{ $labels.destination }}."
          description: The app's push URL refuses connections or responds that it is not ready. Messages accumulate on the broker.
      - alert: QueuesideDeadLettersGrowing
        # Aggregated over replicas first, because the series moves to another pod when the leader changes.
        expr: delta((max by (namespace, kind, name) (queueside_dead_letters))[15m:10s]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} has new dead letters."
          description: Read them through an Endpoint with deadLetters set; Queueside-Dead-Letter-Reason gives the cause of each.
      - alert: QueuesideResourceNotReady
        expr: max by (namespace, kind, name) (queueside_resource_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} is not Ready."
          description: The message of its Ready condition gives the cause.
      - alert: QueuesideConfigRefused
        expr: sum by (namespace, pod) (increase(queueside_config_loads_total{result="refused"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} rejected a new config and kept the last valid one."
          description: The sidecar's log line "config refused" has the cause.
      - alert: QueuesideOperatorDown
        expr: absent(queueside_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the queueside operator is the leader.
          description: Running pods are not affected, but resources are not applied and labelled pods may not be admitted.
