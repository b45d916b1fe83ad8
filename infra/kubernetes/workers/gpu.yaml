apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-worker
spec:
  replicas: 1
  strategy: {type: Recreate} # a second pod would wait for a GPU of its own
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named vllm or prefect would set variables that those misread
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
      containers:
        - name: worker
          image: nudgeflow:gpu
          args: [prefect, worker, start, "--pool=$(GPU_POOL)", --type=process, --limit=1, --with-healthcheck]
          envFrom: [configMapRef: {name: schedule}, secretRef: {name: nudgeflow}]
          env: [{name: NUDGEFLOW_GPUS, value: "1"}] # so that a stage fails if it finds none
          volumeMounts: [{name: shared-memory, mountPath: /dev/shm}]
          resources:
            requests: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 30, timeoutSeconds: 10}
