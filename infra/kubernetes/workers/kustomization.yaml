# Stages run inside long-lived workers. They start at once, and the GPU stays taken.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nudgeflow
resources: [../scheduler, cpu.yaml, gpu.yaml]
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
      - POOL_TYPE=process
