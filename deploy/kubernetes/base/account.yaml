# It has no rights in the cluster. It is here for an AWS role to be bound to.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tenant-purge
