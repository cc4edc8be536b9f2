apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tenant-purge
spec:
  # This gives the metrics the label job="tenant-purge", which the alerts expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: { app.kubernetes.io/name: tenant-purge }
  podMetricsEndpoints:
    - { port: metrics, interval: 30s }
