# This account has no rights in the cluster. It exists so that you can bind an AWS IAM role to it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tenant-purge
