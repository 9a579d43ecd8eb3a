{{- /* Renders a role and its binding. Takes (list $ SUFFIX NAMESPACE RULES); an empty NAMESPACE means cluster scope. */}}
{{- define "queueside.roleAndBinding" }}
{{- $ := first . }}
{{- $name := printf "%s-%s" (include "queueside.name" $) (index . 1) }}
{{- $namespace := index . 2 }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := dict "name" $name "labels" (include "queueside.labels" $ | fromYaml) }}
{{- with $namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- include (last .) $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "queueside.name" $ }}-operator, namespace: {{ quote $.Release.Namespace }}}
{{- end }}

{{- define "queueside.rules.watched" -}}
- {apiGroups: [queueside.dev], resources: [brokers, queues, topics, endpoints], verbs: [get, list, watch, patch]}
- {apiGroups: [queueside.dev], resources: [brokers/status, queues/status, topics/status, endpoints/status], verbs: [patch]}
# The operator deletes no Secret. OpenShift requires that verb to change the owner of a restored one.
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
{{- end }}

{{- define "queueside.rules.cluster" -}}
- {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "queueside.name" . }}-injector]
  verbs: [get, patch]
{{- end }}

{{- define "queueside.rules.own" -}}
{{- $name := include "queueside.name" . -}}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-injector], verbs: [get, update]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}-operator], verbs: [get, update]}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "queueside.metadata" (list $ "operator") | nindent 2 }}
{{- include "queueside.roleAndBinding" (list $ "cluster" "" "queueside.rules.cluster") }}
{{- include "queueside.roleAndBinding" (list $ "own" .Release.Namespace "queueside.rules.own") }}
{{- range .Values.watchNamespaces | default (list "") }}
{{- include "queueside.roleAndBinding" (list $ "watched" . "queueside.rules.watched") }}
{{- end }}
