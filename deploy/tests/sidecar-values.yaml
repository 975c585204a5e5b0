replicas: 2
containers:
  - name: shop
    image: shop:1.0
    securityContext:
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
config:
  memory_budget: 32MiB
  triggers:
    orders:
      sources: [{destination: orders}]
      rules: [{service: billing}]
      max_deliveries: 2000000
