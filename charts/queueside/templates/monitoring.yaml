{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "queueside.metadata" (list $ "operator" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "queueside.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # honorLabels keeps the namespace label of a resource's metrics, which the operator's namespace would replace.
    - {port: admin, interval: {{ .Values.podMonitor.interval }}, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "queueside.metadata" (list $ "sidecars" .Values.podMonitor.labels) | nindent 2 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: queueside.dev/endpoint, operator: Exists}
  podMetricsEndpoints:
    - {port: queueside-admin, interval: {{ .Values.podMonitor.interval }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "queueside.metadata" (list $ "alerts" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "queueside.metadata" (list $ "dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  queueside.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
