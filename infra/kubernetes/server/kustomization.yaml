# Serves the champion. Apply it after ../workers or ../jobs, once there is one. See docs/containers.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nudgeflow
resources: [server.yaml]
images:
  - {name: nudgeflow, newName: registry.invalid/nudgeflow} # yours
