apiVersion: batch/v1
kind: Job
metadata:
  name: tenant-purge-migrate
spec:
  backoffLimit: 4
  activeDeadlineSeconds: 900
  # A Job is immutable, so it must be deleted before the next release is applied.
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels: { app.kubernetes.io/component: migrate }
    spec:
      restartPolicy: Never
      containers:
        - name: tenant-purge
          args: [migrate]
