# kubectl apply --kustomize deploy. The secrets are made apart; see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tenant-purge

resources:
  - kubernetes/base

# Each needs its operator in the cluster. Leave out what you lack.
components:
  - kubernetes/keda
  - kubernetes/pod-monitor

images:
  - name: tenant-purge
    newName: registry.example.com/tenant-purge
    newTag: 0.3.0

# Its name ends in a hash of the files, so an edit restarts every role.
configMapGenerator:
  - name: tenant-purge
    files: [purge.toml]
