# Apply with `kubectl apply --kustomize deploy`. Create the secrets separately; see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tenant-purge

resources:
  - kubernetes/base

# Each component needs its operator in the cluster. Remove a component if you do not have its operator.
components:
  - kubernetes/keda
  - kubernetes/pod-monitor

images:
  - name: tenant-purge
    newName: registry.example.com/tenant-purge
    newTag: 0.3.1

# The ConfigMap's name ends in a hash of the files, so an edit restarts every role.
configMapGenerator:
  - name: tenant-purge
    files: [purge.toml]
