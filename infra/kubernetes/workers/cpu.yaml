apiVersion: apps/v1
kind: Deployment
metadata:
  name: cpu-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: cpu-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cpu-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named vllm or prefect would set variables that those misread
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: nudgeflow:cpu
          args: [prefect, worker, start, "--pool=$(CPU_POOL)", --type=process, --with-healthcheck]
          envFrom: [configMapRef: {name: schedule}, secretRef: {name: nudgeflow}]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 16Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 30, timeoutSeconds: 10}
