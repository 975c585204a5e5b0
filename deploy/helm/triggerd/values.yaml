image:
  repository: triggerd
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 1

# Your application's containers. With any, triggerd is their sidecar and listens on loopback. With
# none it is a server behind a Service, which needs `tls` and users or client certificates.
containers: []
# How long they may take to stop, before triggerd's own time begins.
containersGraceSeconds: 30

# triggerd's configuration file. The chart sets the addresses, tls and drain_timeout. Write a secret
# as ${NAME} and give it under `env`, or as a file of `secretName`.
config:
  log_format: json
env: []
envFrom: []
# A Secret whose keys appear as files in /var/run/secrets/triggerd, such as users' token files.
secretName: ""

tls:
  # A Secret with tls.crt and tls.key, and with ca.crt for client certificates.
  secretName: ""
  # none, optional or required.
  clientCertificates: none

# How long running invocations get at a stop. The grace period follows from it.
drainSeconds: 25

# Each pod's own volume. It is kept when the pod or the release is removed.
storage:
  size: 10Gi
  # The cluster's default if empty.
  className: ""

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}

# More volumes for the pod, and triggerd's mounts of them: for a directory or log source, say.
volumes: []
volumeMounts: []

serviceAccountName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
