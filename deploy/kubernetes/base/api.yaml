apiVersion: apps/v1
kind: Deployment
metadata:
  name: tenant-purge-api
spec:
  # Two replicas, because the application may ask for a tenant's standing at every sign-in.
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/component: api }
  template:
    metadata:
      labels: { app.kubernetes.io/component: api }
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/component: api }
      containers:
        - name: tenant-purge
          args: [serve, --roles=api]
          # The API uses no broker, so that it can start while RabbitMQ is down. Workers publish its messages.
          env:
            - { name: AMQP_URL, value: "" }
          ports:
            - { name: api, containerPort: 8780 }
          # The API stops at once on SIGTERM, so give the Service time to stop sending it traffic.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
---
apiVersion: v1
kind: Service
metadata:
  name: tenant-purge-api
spec:
  selector: { app.kubernetes.io/component: api }
  ports:
    - { name: http, port: 8780, targetPort: api }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tenant-purge-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: api }
