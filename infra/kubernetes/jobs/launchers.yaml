apiVersion: apps/v1
kind: Deployment
metadata:
  name: cpu-launcher
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: cpu-launcher}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cpu-launcher}
    spec:
      serviceAccountName: launcher
      enableServiceLinks: false # a Service named vllm or prefect would set variables that those misread
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: nudgeflow:cpu
          args: [prefect, worker, start, "--pool=$(CPU_POOL)", --type=kubernetes, --with-healthcheck]
          envFrom: [configMapRef: {name: schedule}, secretRef: {name: nudgeflow}]
          env:
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES, value: nudgeflow}
            # Or Prefect would write its password into each Job.
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: nudgeflow}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY, value: PREFECT_API_AUTH_STRING}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 30, timeoutSeconds: 10}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-launcher
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-launcher}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-launcher}
    spec:
      serviceAccountName: launcher
      enableServiceLinks: false # a Service named vllm or prefect would set variables that those misread
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: nudgeflow:cpu
          args: [prefect, worker, start, "--pool=$(GPU_POOL)", --type=kubernetes, --with-healthcheck]
          envFrom: [configMapRef: {name: schedule}, secretRef: {name: nudgeflow}]
          env:
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES, value: nudgeflow}
            # Or Prefect would write its password into each Job.
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: nudgeflow}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY, value: PREFECT_API_AUTH_STRING}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 30, timeoutSeconds: 10}
