{{/* The prefix of every object name. Truncated so that the longest suffix fits in 63 characters. */}}
{{- define "queueside.name" -}}
{{ ternary .Release.Name (printf "%s-queueside" .Release.Name) (contains "queueside" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "queueside.selector" -}}
app.kubernetes.io/name: queueside
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "queueside.labels" -}}
{{ include "queueside.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Renders an object's name, namespace and labels. Takes (list $ SUFFIX EXTRA_LABELS); EXTRA_LABELS is optional. */}}
{{- define "queueside.metadata" -}}
{{- $ := first . -}}
name: {{ include "queueside.name" $ }}-{{ index . 1 }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- merge (include "queueside.labels" $ | fromYaml) (slice . 2 | first | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* Renders an image reference. Takes (list $ "operator") or (list $ "sidecar"). */}}
{{- define "queueside.image" -}}
{{- $ := first . }}
{{- $component := last . }}
{{- with (index $.Values $component).image }}
{{- . }}
{{- else }}
{{- $registry := required (printf "set registry (or %s.image) to the registry that holds the images; no public images exist" $component) $.Values.registry }}
{{- $registry | default "" | trimSuffix "/" }}/queueside-{{ $component }}:{{ $.Values.tag | default $.Chart.AppVersion }}
{{- end }}
{{- end }}

{{/* Quotes one container argument, and escapes it against the kubelet's $(NAME) expansion. */}}
{{- define "queueside.argument" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}
