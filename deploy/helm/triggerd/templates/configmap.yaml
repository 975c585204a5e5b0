apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "triggerd.name" . }}
  labels: {{- include "triggerd.labels" . | nindent 4 }}
data:
  triggerd.yaml: |
    {{- include "triggerd.config" . | nindent 4 }}
