{{- /* The CRDs are templates, because Helm never upgrades the files in a chart's crds/ directory. */}}
{{- if .Values.crds.install }}
{{- range regexSplit "(?m)^---\\s*$" (.Files.Get "files/crds.yaml") -1 }}
{{- with fromYaml . }}
{{- $_ := merge .metadata (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}
