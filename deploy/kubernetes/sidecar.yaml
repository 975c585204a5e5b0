# One pod with triggerd as a native sidecar (Kubernetes 1.29 or later): it starts before the
# application and stops after it. For several pods use the Helm chart, which gives each a volume.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop-triggerd
data:
  triggerd.yaml: |
    listen: 127.0.0.1:7420
    http_listen: 127.0.0.1:7421
    probes_listen: 0.0.0.0:7422
    log_format: json
    drain_timeout: 10s
    triggers:
      - name: orders
        sources: [{destination: orders}]
        rules: [{service: billing}]
---
# Confirmed messages live here, so this must never be an emptyDir.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shop-triggerd
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: shop
spec:
  # 30 s for the application, then drain_timeout, and 20 s to close.
  terminationGracePeriodSeconds: 60
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: triggerd
      image: triggerd:0.1.0
      restartPolicy: Always
      args: [serve, --config, /etc/triggerd/triggerd.yaml]
      ports:
        - {name: probes, containerPort: 7422}
      # The application starts once this passes.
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
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 512Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: config, mountPath: /etc/triggerd, readOnly: true}
  containers:
    # Your application, which calls 127.0.0.1:7420.
    - name: shop
      image: shop:1.0
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: shop-triggerd}
    - name: config
      configMap: {name: shop-triggerd}
