{{- $party := dict "root" . "id" "monitoring" "component" "monitoring" }}
{{- $labels := include "neurofed.labels" $party | fromYaml }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "neurofed.name" $party }}
  labels: {{- merge dict .Values.serviceMonitor.labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- pick $labels "app.kubernetes.io/name" "app.kubernetes.io/instance" | toYaml | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
{{- /* The alerts and dashboards read the coordinator's metrics. */}}
{{- if and .Values.coordinator.enabled .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "neurofed.name" $party }}
  labels: {{- merge dict .Values.prometheusRule.labels $labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if and .Values.coordinator.enabled .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "neurofed.name" $party }}
  labels: {{- merge dict .Values.dashboards.labels $labels | toYaml | nindent 4 }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  neurofed-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
  {{- end }}
{{- end }}
