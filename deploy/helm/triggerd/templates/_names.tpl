{{/* Short enough for the label that a StatefulSet derives from it. */}}
{{- define "triggerd.name" -}}
{{- ternary .Release.Name (printf "%s-triggerd" .Release.Name) (contains "triggerd" .Release.Name) | trunc 46 | trimSuffix "-" -}}
{{- end -}}

{{- define "triggerd.labels" -}}
app.kubernetes.io/name: triggerd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}
