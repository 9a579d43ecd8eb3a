# For `promtool test rules`. Each alert has a series that must fire it and one that must not.
rule_files: [../../../charts/queueside/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'queueside_messages_total{namespace="shop", pod="steady", destination="pricing", outcome="busy"}', values: 0+5x20}
      - {series: 'queueside_messages_total{namespace="shop", pod="one-burst", destination="pricing", outcome="busy"}', values: 0 90x19}
      - {series: 'queueside_messages_total{namespace="shop", pod="fine", destination="pricing", outcome="ok"}', values: 0+5x20}
    promql_expr_test:
      - expr: ALERTS{alertname="QueuesidePoolExhausted", alertstate="firing"} * 1
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="QueuesidePoolExhausted", alertstate="firing", severity="warning", namespace="shop", pod="steady", destination="pricing"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'queueside_broker_connected{namespace="shop", pod="a", broker="main"}', values: 1 0x9}
      - {series: 'queueside_broker_connected{namespace="shop", pod="b", broker="main"}', values: 1 0x9}
      - {series: 'queueside_broker_connected{namespace="shop", pod="a", broker="restarted"}', values: 1 1 0 0 1x6}
    alert_rule_test:
      - {alertname: QueuesideBrokerUnreachable, eval_time: 2m}
      - alertname: QueuesideBrokerUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, broker: main}
            exp_annotations:
              summary: 2 sidecars in shop cannot reach the broker main.
              description: The sidecar's log line "broker unreachable" has the cause.

  - interval: 30s
    input_series:
      - {series: 'queueside_listener_paused{namespace="shop", pod="retrying", destination="orders"}', values: 1x5 0 1x9}
      - {series: 'queueside_listener_paused{namespace="shop", pod="slow-start", destination="orders"}', values: 1x5 0x10}
    promql_expr_test:
      - expr: ALERTS{alertname="QueuesideListenerPaused", alertstate="firing"} * 1
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="QueuesideListenerPaused", alertstate="firing", severity="warning", namespace="shop", pod="retrying", destination="orders"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'queueside_dead_letters{namespace="shop", kind="Queue", name="grew", pod="old-leader"}', values: 3x9 stale}
      - {series: 'queueside_dead_letters{namespace="shop", kind="Queue", name="grew", pod="new-leader"}', values: _x10 4x30}
      - {series: 'queueside_dead_letters{namespace="shop", kind="Queue", name="old-letters", pod="new-leader"}', values: _x10 70x30}
      - {series: 'queueside_dead_letters{namespace="shop", kind="Queue", name="drained", pod="new-leader"}', values: 40-1x40}
    promql_expr_test:
      - expr: ALERTS{alertname="QueuesideDeadLettersGrowing"} * 1
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="QueuesideDeadLettersGrowing", alertstate="firing", severity="warning", namespace="shop", kind="Queue", name="grew"}', value: 1}
      - {expr: 'ALERTS{alertname="QueuesideDeadLettersGrowing"}', eval_time: 30m}

  - interval: 1m
    input_series:
      - {series: 'queueside_resource_ready{namespace="shop", kind="Queue", name="stuck"}', values: 0x15}
      - {series: 'queueside_resource_ready{namespace="shop", kind="Queue", name="new"}', values: 0x5 1x10}
    promql_expr_test:
      - expr: ALERTS{alertname="QueuesideResourceNotReady"} * 1
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="QueuesideResourceNotReady", alertstate="firing", severity="warning", namespace="shop", kind="Queue", name="stuck"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'queueside_config_loads_total{namespace="shop", pod="a", result="refused"}', values: 0 0 1x5}
      - {series: 'queueside_config_loads_total{namespace="shop", pod="b", result="ok"}', values: 1 1 2x5}
    promql_expr_test:
      - expr: ALERTS{alertname="QueuesideConfigRefused"} * 1
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="QueuesideConfigRefused", alertstate="firing", severity="warning", namespace="shop", pod="a"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'queueside_operator_leader{pod="a"}', values: 1x5 stale}
      - {series: 'queueside_operator_leader{pod="b"}', values: 0x15}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="QueuesideOperatorDown"}', eval_time: 5m}
      - expr: ALERTS{alertname="QueuesideOperatorDown"} * 1
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="QueuesideOperatorDown", alertstate="firing", severity="critical"}', value: 1}
