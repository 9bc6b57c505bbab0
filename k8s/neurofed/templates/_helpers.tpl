{{/* Each helper below takes a party: a dict of root (the chart's context), id, component and values. */}}

{{- define "neurofed.name" -}}
{{ .root.Release.Name | trunc 29 | trimSuffix "-" }}-{{ .id }}
{{- end }}

{{- define "neurofed.selector" -}}
app.kubernetes.io/name: neurofed
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
neurofed/party: {{ .id }}
{{- end }}

{{- define "neurofed.labels" -}}
{{ include "neurofed.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
{{- end }}

{{- define "neurofed.image" -}}
{{ .values.image.repository }}:{{ .values.image.tag | default .root.Chart.AppVersion }}
{{- end }}

{{/* A Deployment, down to the pod's settings that every party shares. */}}
{{- define "neurofed.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "neurofed.name" . }}
  labels: {{- include "neurofed.labels" . | nindent 4 }}
spec:
  # One process owns a state folder, so the old pod must go before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "neurofed.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "neurofed.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .root.Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key, $value := pick .values "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
      {{- with $value }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int64 .values.runAsUser }}
        runAsGroup: {{ int64 .values.runAsGroup }}
        fsGroup: {{ int64 .values.runAsGroup }}
        fsGroupChangePolicy: OnRootMismatch
        {{- with .values.supplementalGroups }}
        supplementalGroups: {{ toJson . }}
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
{{- end }}

{{/* The container's settings that every party shares. */}}
{{- define "neurofed.container" -}}
name: {{ .component }}
image: {{ include "neurofed.image" . | quote }}
imagePullPolicy: {{ .values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  timeoutSeconds: 10
{{- end }}

{{- define "neurofed.volumes" -}}
- name: state
  persistentVolumeClaim:
    claimName: {{ .values.persistence.existingClaim | default (include "neurofed.name" .) | quote }}
- name: tmp
  emptyDir: {}
{{- end }}

{{/* What every party has beside its Deployment: a claim, and a Service for its metrics alone. */}}
{{- define "neurofed.companions" -}}
{{- if not .values.persistence.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "neurofed.name" . }}
  labels: {{- include "neurofed.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .values.persistence.size | quote }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "neurofed.name" . }}-metrics
  labels: {{- include "neurofed.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "neurofed.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
{{- end }}

{{/* A NetworkPolicy, given the party's own rules as the lists `ingress` and `egress`. */}}
{{- define "neurofed.policy" -}}
{{- if .root.Values.networkPolicy.enabled }}
{{- $ingress := .ingress }}
{{- with .root.Values.networkPolicy.metricsFrom }}
{{- $ingress = append $ingress (dict "from" . "ports" (list (dict "port" 9464))) }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "neurofed.name" . }}
  labels: {{- include "neurofed.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "neurofed.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress: {{- toYaml $ingress | nindent 4 }}
  egress: {{- toYaml .egress | nindent 4 }}
{{- end }}
{{- end }}
