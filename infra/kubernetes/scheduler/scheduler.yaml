apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: workspace
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  replicas: 1
  strategy: {type: Recreate} # one pod at a time has the volume
  selector:
    matchLabels: {app.kubernetes.io/name: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: scheduler}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named vllm or prefect would set variables that those misread
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
        fsGroupChangePolicy: OnRootMismatch
      volumes:
        - name: workspace
          persistentVolumeClaim: {claimName: workspace}
      initContainers:
        - name: deploy
          image: nudgeflow:cpu
          args:
            - sh
            - -ec
            - |
              test -d repository || git clone -- "$WORKSPACE_REPOSITORY" repository
              cd repository
              nudgeflow deploy --cron "$CRON" --set executor.kind=pool \
                --set "executor.pool.type=$POOL_TYPE" --set "executor.pool.storage=$POOL_STORAGE"
          envFrom: &variables
            - configMapRef: {name: schedule}
            - secretRef: {name: nudgeflow}
            - secretRef: {name: nudgeflow-scheduler}
          volumeMounts: &mounts [{name: workspace, mountPath: /workspace}]
          resources: &resources
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext: &unprivileged {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      containers:
        - name: worker
          image: nudgeflow:cpu
          args: [prefect, worker, start, "--pool=$(SCHEDULE_POOL)", --type=process, --with-healthcheck]
          envFrom: *variables
          volumeMounts: *mounts
          resources: *resources
          securityContext: *unprivileged
          startupProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 30, timeoutSeconds: 10}
