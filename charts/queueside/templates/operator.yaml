{{- $name := include "queueside.name" . }}
{{- $wildcardAddress := ternary "[::]" "0.0.0.0" (eq .Values.ipFamily "IPv6") }}
{{- $operator := .Values.operator }}
{{- $adminPort := $operator.adminPort | default 8080 | int }}
{{- $webhookPort := .Values.injector.port | default (ternary 10250 9443 (not $operator.hostNetwork)) | int }}
{{- if and $operator.hostNetwork (has 10250 (list $adminPort $webhookPort)) }}
{{- fail "with operator.hostNetwork, injector.port and operator.adminPort must not be 10250, which the kubelet uses" }}
{{- end }}
{{- if eq $adminPort $webhookPort }}
{{- fail (printf "injector.port and operator.adminPort must differ, but both are %d" $adminPort) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "queueside.metadata" (list $ "operator") | nindent 2 }}
spec:
  replicas: {{ $operator.replicas }}
  # Lets the Service start routing to a new replica before an old one is deleted or `helm --wait` returns.
  minReadySeconds: 3
  strategy:
    {{- if $operator.hostNetwork }}
    # A new replica needs a node on which the ports are free.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
    {{- end }}
  selector:
    matchLabels:
      {{- include "queueside.selector" . | nindent 6 }}
  template:
    metadata:
      {{- if hasKey ($operator.podLabels | default dict) "queueside.dev/endpoint" }}
      {{- fail "operator.podLabels: queueside.dev/endpoint is not allowed, because the operator's pods would depend on their own webhook" }}
      {{- end }}
      labels:
        {{- merge (include "queueside.labels" . | fromYaml) ($operator.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $operator.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}-operator
      # A Service named queueside-… would otherwise set QUEUESIDE_* variables that the operator reads as flags.
      enableServiceLinks: false
      {{- if $operator.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with $operator.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with $operator.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ merge (deepCopy ($operator.nodeSelector | default dict)) (dict "kubernetes.io/os" "linux") | toJson }}
      {{- with $operator.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with $operator.affinity }}
      affinity: {{ toJson . }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "queueside.selector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "queueside.image" (list $ "operator") | quote }}
          imagePullPolicy: {{ $operator.imagePullPolicy }}
          args:
            - run
            - --admin-listen={{ $wildcardAddress }}:{{ $adminPort }}
            - --log-level={{ $operator.logLevel }}
            - --lease={{ $name }}-operator
            {{- range .Values.watchNamespaces }}
            - --watch-namespace={{ . }}
            {{- end }}
            {{- with .Values.installation }}
            - --installation={{ . }}
            {{- end }}
            - --webhook-listen={{ $wildcardAddress }}:{{ $webhookPort }}
            - --webhook-name={{ $name }}-injector
            - --sidecar-image={{ include "queueside.image" (list $ "sidecar") }}
            {{- with .Values.sidecar }}
            - --sidecar-pull-policy={{ .imagePullPolicy }}
            - --sidecar-log-level={{ .logLevel }}
            {{- $resources := dict }}
            {{- range $kind, $quantities := .resources }}
            {{- range $resource, $quantity := $quantities }}
            {{- if not (kindIs "invalid" $quantity) }}
            {{- $_ := merge $resources (dict $kind (dict $resource (toJson $quantity | trimAll "\""))) }}
            {{- end }}
            {{- end }}
            {{- end }}
            - {{ printf "--sidecar-resources=%s" (toJson $resources) | quote }}
            {{- range .imagePullSecrets }}
            - --sidecar-pull-secret={{ . }}
            {{- end }}
            {{- range .env }}
            - {{ printf "--sidecar-env=%s" (toJson .) | include "queueside.argument" }}
            {{- end }}
            {{- end }}
            {{- range $operator.args }}
            - {{ quote . }}
            {{- end }}
          {{- with $operator.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: admin, containerPort: {{ $adminPort }}}
            - {name: webhook, containerPort: {{ $webhookPort }}}
          # The injector's port opens once the API server trusts its certificate. A standby is ready too.
          startupProbe:
            httpGet: {path: /readyz, port: webhook, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: webhook, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with $operator.resources }}
          resources: {{ toJson . }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- if gt (int $operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "queueside.metadata" (list $ "operator") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "queueside.selector" . | nindent 6 }}
{{- end }}
