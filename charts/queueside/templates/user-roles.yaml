{{- /*
Aggregates queueside's resources into the built-in roles view, edit and admin. A Broker makes the operator send
requests to any URL, so admin can write Brokers only with rbac.namespaceAdminsManageBrokers.
*/}}
{{- if .Values.rbac.aggregate }}
{{- $writeVerbs := list "create" "update" "patch" "delete" "deletecollection" }}
{{- $roles := dict
  "view" (dict "resources" (list "brokers" "queues" "topics" "endpoints") "verbs" (list "get" "list" "watch"))
  "edit" (dict "resources" (list "queues" "topics" "endpoints") "verbs" $writeVerbs) }}
{{- if .Values.rbac.namespaceAdminsManageBrokers }}
{{- $_ := set $roles "admin" (dict "resources" (list "brokers") "verbs" $writeVerbs) }}
{{- end }}
{{- range $role, $rule := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "queueside.name" $ }}-{{ $role }}
  labels:
    {{- include "queueside.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [queueside.dev], resources: {{ toJson $rule.resources }}, verbs: {{ toJson $rule.verbs }}}
{{- end }}
{{- end }}
---
# Not aggregated and not bound. Bind it to the users who may create and change Brokers.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "queueside.name" . }}-broker-admin
  labels:
    {{- include "queueside.labels" . | nindent 4 }}
rules:
  - apiGroups: [queueside.dev]
    resources: [brokers]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
