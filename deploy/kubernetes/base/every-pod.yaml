# This is a patch. kustomization.yaml picks its targets, and the kind and name here are ignored.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-pod
spec:
  template:
    spec:
      serviceAccountName: tenant-purge
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tenant-purge
          image: tenant-purge
          envFrom:
            - secretRef: { name: tenant-purge }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            # This also prevents a ledger in a local folder, which would be lost with its pod.
            readOnlyRootFilesystem: true
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 512Mi }
          volumeMounts:
            - { name: config, mountPath: /etc/tenant-purge, readOnly: true }
      volumes:
        - name: config
          configMap: { name: tenant-purge }
