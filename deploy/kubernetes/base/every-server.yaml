# This is a patch. kustomization.yaml picks its targets, and the name here is ignored.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-server
spec:
  strategy:
    # New pods exit until the migration is done, and the old ones serve meanwhile.
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    spec:
      # On SIGTERM, running batches get 20 seconds to commit.
      terminationGracePeriodSeconds: 40
      containers:
        - name: tenant-purge
          ports:
            - { name: metrics, containerPort: 9464 }
          # The port opens only once the database, the ledger and the broker have answered.
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            failureThreshold: 60
          # This does not use /readyz, because restarting the pod would not help when the database is down.
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 5
