apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: moorage
resources: [namespace.yaml, coordinator.yaml, worker.yaml, web.yaml]
# Name your registry in newName. To upgrade, change the first tag and apply, then the second.
images:
  - {name: moorage, newName: moorage, newTag: 0.3.0}
  - {name: moorage-worker, newName: moorage, newTag: 0.3.0-cuda12}
