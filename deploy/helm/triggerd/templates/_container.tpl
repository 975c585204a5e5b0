{{- define "triggerd.container" -}}
name: triggerd
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args: [serve, --config, /etc/triggerd/triggerd.yaml]
env: {{ toJson .Values.env }}
envFrom: {{ toJson .Values.envFrom }}
ports:
  - {name: probes, containerPort: 7422}
{{- if not .Values.containers }}
  - {name: grpc, containerPort: 7420}
  - {name: console, containerPort: 7421}
{{- end }}
startupProbe:
  httpGet: {path: /readyz, port: probes}
  periodSeconds: 1
  failureThreshold: 3600
livenessProbe:
  httpGet: {path: /healthz, port: probes}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: probes}
  timeoutSeconds: 5
resources: {{ toJson .Values.resources }}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: triggerd-data, mountPath: /data}
  - {name: triggerd-config, mountPath: /etc/triggerd, readOnly: true}
{{- if .Values.tls.secretName }}
  - {name: triggerd-tls, mountPath: /var/run/secrets/tls, readOnly: true}
{{- end }}
{{- if .Values.secretName }}
  - {name: triggerd-secret, mountPath: /var/run/secrets/triggerd, readOnly: true}
{{- end }}
{{- range .Values.volumeMounts }}
  - {{ toJson . }}
{{- end }}
{{- end -}}
