{{- /*
Renders the fields that all webhooks have. Takes (list $ PATH CONDITIONS), where CONDITIONS maps names to CEL.

The operator writes caBundle. It is omitted here, so that rendering is deterministic. namespaceSelector is omitted
because AKS edits it, after which a server-side apply of that field would conflict.
*/}}
{{- define "queueside.webhook" -}}
{{- $ := first . }}
{{- $conditions := last . }}
{{- with $.Values.watchNamespaces }}
{{- $_ := set $conditions "namespace-is-watched" (printf "request.namespace in %s" (toJson .)) }}
{{- end -}}
admissionReviewVersions: [v1]
sideEffects: None
clientConfig:
  service:
    name: {{ include "queueside.name" $ }}-injector
    namespace: {{ $.Release.Namespace | quote }}
    path: {{ index . 1 }}
    port: 443
{{- with $conditions }}
matchConditions:
  {{- range $name, $expression := . }}
  - {name: {{ $name }}, expression: {{ quote $expression }}}
  {{- end }}
{{- end }}
{{- end }}
{{- $hasLabel := "template.?metadata.?labels[?'queueside.dev/endpoint'].hasValue()" }}
{{- $podsAreLabelled := printf "object.?spec.?%s || object.?spec.?jobTemplate.?spec.?%s" $hasLabel $hasLabel }}
{{- $operatorUser := printf "system:serviceaccount:%s:%s-operator" .Release.Namespace (include "queueside.name" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "queueside.metadata" (list $ "injector") | nindent 2 }}
spec:
  ipFamilies: [{{ .Values.ipFamily }}]
  selector:
    {{- include "queueside.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "queueside.name" . }}-injector
  labels:
    {{- include "queueside.labels" . | nindent 4 }}
webhooks:
  # failurePolicy Fail keeps a labelled pod from starting without its sidecar. objectSelector exempts all other pods.
  - name: pods.queueside.dev
    {{- include "queueside.webhook" (list $ "/inject" dict) | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: {{ .Values.injector.timeoutSeconds }}
    objectSelector:
      matchExpressions:
        - {key: queueside.dev/endpoint, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
  # Never mutates. Returns the warning or error that a workload's pods would get to the user who applies it.
  - name: workloads.queueside.dev
    {{- include "queueside.webhook" (list $ "/inject" (dict "pods-are-labelled" $podsAreLabelled)) | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, statefulsets, daemonsets]
        operations: [CREATE, UPDATE]
        scope: Namespaced
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE], scope: Namespaced}
  # Never mutates and never rejects. Warns about a name that does not exist.
  - name: references.queueside.dev
    {{- include "queueside.webhook" (list $ "/check" (dict "not-the-operator" (printf "request.userInfo.username != %q" $operatorUser))) | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - apiGroups: [queueside.dev]
        apiVersions: [v1alpha1]
        resources: [brokers, queues, topics, endpoints]
        operations: [CREATE, UPDATE]
        scope: Namespaced
