# No Deployment here sets `replicas`, so each starts with one pod, and a new apply does not undo KEDA's scaling.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tenant-purge-watcher
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: watcher }
  template:
    metadata:
      labels: { app.kubernetes.io/component: watcher }
    spec:
      containers:
        - name: tenant-purge
          args: [serve, --roles=watcher]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tenant-purge-participant
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: participant }
  template:
    metadata:
      labels: { app.kubernetes.io/component: participant }
    spec:
      containers:
        - name: tenant-purge
          args: [serve, --roles=participant]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tenant-purge-verifier
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: verifier }
  template:
    metadata:
      labels: { app.kubernetes.io/component: verifier }
    spec:
      containers:
        - name: tenant-purge
          args: [serve, --roles=verifier]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tenant-purge-failure
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: failure }
  template:
    metadata:
      labels: { app.kubernetes.io/component: failure }
    spec:
      containers:
        - name: tenant-purge
          args: [serve, --roles=failure]
