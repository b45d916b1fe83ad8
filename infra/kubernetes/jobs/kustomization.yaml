# Each attempt at a stage is a Job, so a GPU is taken only while it is used.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nudgeflow
resources: [../scheduler, access.yaml, launchers.yaml]
images:
  - {name: nudgeflow, newName: registry.invalid/nudgeflow} # yours
configMapGenerator:
  - name: schedule
    literals:
      - CRON=0 2 * * *
      - POOL_STORAGE=s3://nudgeflow/stages
      - POOL_TYPE=kubernetes
