{{- if .Values.coordinator.enabled }}
{{- $values := merge (dict "runAsUser" 10001 "runAsGroup" 10001) .Values.coordinator }}
{{- $party := dict "root" . "id" "coordinator" "component" "coordinator" "values" $values }}
{{- $name := include "neurofed.name" $party }}
{{- $service := $values.service }}
{{ include "neurofed.deployment" $party }}
      containers:
        - {{ include "neurofed.container" $party | indent 10 | trim }}
          env:
            - name: NEUROFED_PUBLIC_ADDRESS
              value: {{ $values.publicAddress | default (printf "%s.%s.svc:%d" $name .Release.Namespace (int $service.port)) | quote }}
            - name: NEUROFED_LOG_FORMAT
              value: {{ .Values.logFormat }}
            # For the line that `neurofed invite` shows.
            - name: NEUROFED_IMAGE
              value: {{ include "neurofed.image" (dict "root" . "values" .Values.nodeDefaults) | quote }}
          ports:
            - {name: federation, containerPort: 7443}
            - {name: metrics, containerPort: 9464}
          resources: {{- toYaml $values.resources | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes: {{- include "neurofed.volumes" $party | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "neurofed.labels" $party | nindent 4 }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  {{- with $service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector: {{- include "neurofed.selector" $party | nindent 4 }}
  ports:
    - name: tcp-federation  # the prefix keeps a service mesh from reading it as HTTP
      port: {{ $service.port }}
      targetPort: federation
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- with $values.gateway.parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1alpha2
kind: TCPRoute
metadata:
  name: {{ $name }}
  labels: {{- include "neurofed.labels" $party | nindent 4 }}
spec:
  parentRefs: {{- toYaml . | nindent 4 }}
  rules:
    - backendRefs:
        - {name: {{ $name }}, port: {{ $service.port }}}
{{- end }}
{{- include "neurofed.companions" $party }}
{{- $rule := dict "ports" (list (dict "port" 7443)) }}
{{- with .Values.networkPolicy.coordinatorFrom }}
{{- $own := dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "neurofed" "app.kubernetes.io/instance" $.Release.Name)) }}
{{- $_ := set $rule "from" (append . $own) }}
{{- end }}
{{- include "neurofed.policy" (dict "root" . "id" "coordinator" "component" "coordinator" "ingress" (list $rule) "egress" list) }}
{{- else if not .Values.nodes }}
{{- fail "There is nothing to install. Set coordinator.enabled, or add an entry under nodes." }}
{{- end }}
