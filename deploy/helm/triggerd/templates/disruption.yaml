{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "triggerd.name" . }}
  labels: {{- include "triggerd.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "triggerd.labels" . | nindent 6 }}
{{- end }}
