{{- range $site, $given := .Values.nodes }}
{{- $values := mergeOverwrite (deepCopy $.Values.nodeDefaults) $given }}
{{- $party := dict "root" $ "id" (print "node-" $site) "component" "node" "values" $values }}
{{- range $key, $value := dict "labels" $values.labels "invitationSecret" $values.invitationSecret "data.volume" $values.data.volume }}
{{- if not $value }}{{ fail (printf "Set nodes.%s.%s. The chart's values.yaml has an example." $site $key) }}{{ end }}
{{- end }}
{{- $resources := deepCopy $values.resources }}
{{- if $values.gpus }}{{ $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $values.gpus)) }}{{ end }}
{{- /* Read-only at the source too, or Kubernetes would hand the dataset's files to fsGroup. */}}
{{- $data := deepCopy $values.data.volume }}
{{- range $source := pick $data "persistentVolumeClaim" "nfs" "csi" "iscsi" "fc" }}{{ $_ := set $source "readOnly" true }}{{ end }}
---
{{ include "neurofed.deployment" $party }}
      containers:
        - {{ include "neurofed.container" $party | indent 10 | trim }}
          args:
            - {{ print "--labels=" (join "," $values.labels) | quote }}
            - --min-subjects={{ int $values.minSubjects }}
            - --invite=/run/secrets/neurofed/invitation
            - --metrics=0.0.0.0:9464
            - --log-format={{ $.Values.logFormat }}
            {{- if $values.policy }}
            - --policy=/etc/neurofed/policy.yaml
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # torch would count the host's cores, not the pod's.
            - name: NEUROFED_THREADS
              {{- if dig "requests" "cpu" "" $resources }}
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
              {{- else }}
              value: "1"
              {{- end }}
            {{- with $values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9464}
          resources: {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: invitation, mountPath: /run/secrets/neurofed, readOnly: true}
            {{- if $values.policy }}
            - {name: policy, mountPath: /etc/neurofed, readOnly: true}
            {{- end }}
            - name: data
              mountPath: /data
              readOnly: true
              {{- with $values.data.subPath }}
              subPath: {{ quote . }}
              {{- end }}
      volumes: {{- include "neurofed.volumes" $party | nindent 8 }}
        - name: invitation
          secret:
            secretName: {{ $values.invitationSecret | quote }}
        - name: data
          {{- toYaml $data | nindent 10 }}
{{- with $values.policy }}
        - name: policy
          configMap:
            name: {{ include "neurofed.name" $party }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "neurofed.name" $party }}
  labels: {{- include "neurofed.labels" $party | nindent 4 }}
data:
  policy.yaml: {{ toYaml . | quote }}
{{- end }}
{{- include "neurofed.companions" $party }}
{{- $dns := dict "ports" (list (dict "port" 53 "protocol" "UDP") (dict "port" 53 "protocol" "TCP")) }}
{{- include "neurofed.policy" (merge (dict "ingress" list "egress" (prepend $.Values.networkPolicy.nodeEgress $dns)) $party) }}
{{- end }}
