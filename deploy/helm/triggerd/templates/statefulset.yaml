{{- $name := include "triggerd.name" . -}}
{{- /* What the server reloads by itself is left out, so that changing it restarts no pod. */ -}}
{{- $fixed := omit (include "triggerd.config" . | fromYaml) "triggers" "consumers" "users" -}}
{{- $_ := set $fixed "has_users" (not (empty .Values.config.users)) -}}
{{- $closingSeconds := 20 -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "triggerd.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  selector:
    matchLabels: {{- include "triggerd.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "triggerd.labels" . | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ merge (dict "checksum/config" (toYaml $fixed | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds $closingSeconds (ternary 0 .Values.containersGraceSeconds (empty .Values.containers)) }}
      {{- /* A Service named triggerd-… would set variables that the server reads. */}}
      enableServiceLinks: false
      serviceAccountName: {{ .Values.serviceAccountName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- if .Values.containers }}
      initContainers:
        - restartPolicy: Always
          {{- include "triggerd.container" . | nindent 10 }}
      containers: {{- toYaml .Values.containers | nindent 8 }}
      {{- else }}
      automountServiceAccountToken: false
      containers:
        - {{ include "triggerd.container" . | indent 10 | trim }}
      {{- end }}
      volumes:
        - name: triggerd-config
          configMap: {name: {{ $name }}}
        {{- with .Values.tls.secretName }}
        - name: triggerd-tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.secretName }}
        - name: triggerd-secret
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: triggerd-data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
