{{- define "blockhaul.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end -}}

{{/*
The rest take a part: a dict of "root", its "name", its "values", and its "probes". Those are
the "port" and "scheme" of /metrics, /healthz and /readyz.
*/}}

{{- define "blockhaul.name" -}}
{{- $release := .root.Release.Name -}}
{{- printf "%s-%s" (contains "blockhaul" $release | ternary $release (print $release "-blockhaul") | trunc 50 | trimSuffix "-") .name -}}
{{- end -}}

{{- define "blockhaul.selector" -}}
app.kubernetes.io/name: blockhaul
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .name }}
{{- end -}}

{{- define "blockhaul.metadata" -}}
name: {{ include "blockhaul.name" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "blockhaul.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end -}}

{{/* A Deployment, up to the fields of its pod's spec that differ from part to part. */}}
{{- define "blockhaul.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "blockhaul.metadata" . | nindent 2 }}
spec:
  replicas: {{ .values.replicas }}
  {{- if .recreate }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "blockhaul.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "blockhaul.selector" . | nindent 8 }}
      annotations:
        {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .probes.port) "prometheus.io/scheme" (lower .probes.scheme) }}
        {{- merge (dict) .values.podAnnotations $scrape | toYaml | nindent 8 }}
    spec:
      enableServiceLinks: false # or a Service named blockhaul-… would set BLOCKHAUL_ variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "blockhaul.selector" . | nindent 14 }}
      nodeSelector: {{ toJson .values.nodeSelector }}
      tolerations: {{ toJson .values.tolerations }}
      imagePullSecrets:
        {{- range .root.Values.image.pullSecrets }}
        - name: {{ quote . }}
        {{- end }}
{{- end -}}

{{/* What every container has. */}}
{{- define "blockhaul.container" -}}
name: {{ .name }}
image: {{ include "blockhaul.image" .root | quote }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
command: [blockhaul, {{ .name }}]
resources: {{ toJson .values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- with .probes }}
startupProbe:
  httpGet: {path: /healthz, port: {{ .port }}, scheme: {{ .scheme }}}
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: {{ .port }}, scheme: {{ .scheme }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: {{ .port }}, scheme: {{ .scheme }}}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}
{{- end -}}

{{/* The objects that go with every Deployment. */}}
{{- define "blockhaul.companions" -}}
{{- if gt (int .values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "blockhaul.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "blockhaul.selector" . | nindent 6 }}
{{- end }}
{{- if .root.Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "blockhaul.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "blockhaul.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: {{ eq .name "hub" | ternary "hub" "metrics" }}
      {{- if eq .probes.scheme "HTTPS" }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true} # no certificate names a pod's address
      {{- end }}
{{- end }}
{{- with .values.service }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "blockhaul.metadata" $ | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  type: {{ .type }}
  selector:
    {{- include "blockhaul.selector" $ | nindent 4 }}
  ports:
    - {name: {{ $.name }}, port: {{ .port }}, targetPort: {{ $.name }}}
{{- end }}
{{- end -}}
