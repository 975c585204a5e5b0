# Gives each pod a name, and Prometheus its metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "triggerd.name" . }}-pods
  labels: {{- include "triggerd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "triggerd.labels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 7422}
{{- if not .Values.containers }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "triggerd.name" . }}
  labels: {{- include "triggerd.labels" . | nindent 4 }}
spec:
  selector: {{- include "triggerd.labels" . | nindent 4 }}
  # An ack id is good only on the replica that gave it.
  sessionAffinity: ClientIP
  ports:
    - {name: grpc, port: 7420, targetPort: grpc}
    - {name: console, port: 7421, targetPort: console}
{{- end }}
