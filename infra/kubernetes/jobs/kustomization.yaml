# Each attempt at a stage is a Job, so a GPU is taken only while it is used.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nudgeflow
resources: [../scheduler, access.yaml, launchers.yaml]
patches:
  - target: {kind: Deployment, name: scheduler}
    patch: |
      - {op: add, path: /spec/template/spec/serviceAccountName, value: flow}
      - {op: replace, path: /spec/template/spec/automountServiceAccountToken, value: true}
images:
  - {name: nudgeflow, newName: registry.invalid/nudgeflow} # yours
configMapGenerator:
  - name: schedule
    literals:
      - CRON=0 2 * * *
      # As in params.yaml: tracking.model_name with -schedule, executor.pool.cpu and executor.pool.gpu.
      - SCHEDULE_POOL=nudgeflow-schedule
      - CPU_POOL=nudgeflow-cpu
      - GPU_POOL=nudgeflow-gpu
      - POOL_STORAGE=s3://nudgeflow/stages
      - POOL_TYPE=kubernetes
