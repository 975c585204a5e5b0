{{/* The configuration file, after refusing values that would expose, split or lose messages. */}}
{{- define "triggerd.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $shared := not .Values.containers -}}
{{- $clients := .Values.tls.clientCertificates -}}

{{- range list "listen" "http_listen" "probes_listen" "data_dir" "drain_timeout" "tls" -}}
  {{- if hasKey $config . -}}
    {{- fail (printf "the chart sets config.%s; remove it" .) -}}
  {{- end -}}
{{- end -}}
{{- if and (ne $clients "none") (not .Values.tls.secretName) -}}
  {{- fail "tls.clientCertificates needs tls.secretName" -}}
{{- end -}}
{{- $guarded := and .Values.tls.secretName (or $config.users (eq $clients "required")) -}}
{{- if and $shared (not $guarded) (not $config.allow_remote) -}}
  {{- fail "give your application under containers; or, for a shared server, tls.secretName with config.users or required client certificates" -}}
{{- end -}}
{{- if gt (int .Values.replicas) 1 -}}
  {{- if $config.single_replica -}}
    {{- fail "config.single_replica is not true of several replicas; give config.state instead" -}}
  {{- end -}}
  {{- $embedded := hasPrefix "embedded" (dig "connections" "default" "url" "embedded" $config | trim | lower) -}}
  {{- if and $shared (or $embedded (not $config.state)) -}}
    {{- fail "replicas behind one Service must share a broker and their state; give config.connections.default and config.state" -}}
  {{- end -}}
{{- end -}}

{{- $host := ternary "0.0.0.0" "127.0.0.1" $shared -}}
{{- $_ := set $config "listen" (printf "%s:7420" $host) -}}
{{- $_ := set $config "http_listen" (printf "%s:7421" $host) -}}
{{- $_ := set $config "probes_listen" "0.0.0.0:7422" -}}
{{- $_ := set $config "drain_timeout" (printf "%ds" (int .Values.drainSeconds)) -}}
{{- if $shared -}}
  {{- $service := printf "%s.%s" (include "triggerd.name" .) .Release.Namespace -}}
  {{- $names := list (include "triggerd.name" .) $service (print $service ".svc") (print $service ".svc.cluster.local") -}}
  {{- $_ := set $config "console_hosts" (concat $names ($config.console_hosts | default list)) -}}
{{- end -}}
{{- if .Values.tls.secretName -}}
  {{- $tls := dict "cert_file" "/var/run/secrets/tls/tls.crt" "key_file" "/var/run/secrets/tls/tls.key" -}}
  {{- if ne $clients "none" -}}
    {{- $_ := set $tls "client_ca_file" "/var/run/secrets/tls/ca.crt" -}}
    {{- $_ := set $tls "client_certificate_optional" (eq $clients "optional") -}}
  {{- end -}}
  {{- $_ := set $config "tls" $tls -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}
