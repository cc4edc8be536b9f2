apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - account.yaml
  - migrate.yaml
  - workers.yaml
  - api.yaml

patches:
  - path: every-pod.yaml
    target: { kind: Deployment|Job }
  - path: every-server.yaml
    target: { kind: Deployment }

labels:
  - pairs: { app.kubernetes.io/name: tenant-purge }
    includeSelectors: true
