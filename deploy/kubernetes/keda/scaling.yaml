# A lane has one message at a time, so a queue's depth is about the number of lanes that can run. Most of
# those messages are unacknowledged, and only the management API counts them: over AMQP, a busy queue looks empty.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: tenant-purge
spec:
  secretTargetRef:
    - { parameter: host, name: tenant-purge-scaler, key: url }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tenant-purge-participant
spec:
  scaleTargetRef: { name: tenant-purge-participant }
  # Do not scale to zero: a message that waits 15 seconds for a pod is assumed to be lost, and is sent again.
  minReplicaCount: 1
  # Each pod adds load and connections to the application's databases.
  maxReplicaCount: 4
  triggers:
    - type: rabbitmq
      authenticationRef: { name: tenant-purge }
      metadata:
        protocol: http
        useRegex: "true"
        queueName: \.participant\.
        # A pod works on every queue at once, so the deepest queue decides how many pods are needed.
        operation: max
        mode: QueueLength
        # Keep this equal to `concurrency` in queues.toml.
        value: "4"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tenant-purge-verifier
spec:
  scaleTargetRef: { name: tenant-purge-verifier }
  minReplicaCount: 1
  maxReplicaCount: 2
  triggers:
    - type: rabbitmq
      authenticationRef: { name: tenant-purge }
      metadata:
        protocol: http
        useRegex: "true"
        queueName: \.verifier$
        operation: max
        mode: QueueLength
        value: "4"
