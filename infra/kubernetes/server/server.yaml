apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
        fsGroupChangePolicy: OnRootMismatch
      affinity: # it shares the scheduler's volume, where --record keeps its log
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: scheduler}
      volumes:
        - name: workspace
          persistentVolumeClaim: {claimName: workspace}
      containers:
        - name: server
          image: nudgeflow:cpu
          args: [sh, -ec, "cd repository && exec nudgeflow serve --host=0.0.0.0 --port=8000 $SERVE_OPTIONS"]
          envFrom:
            - secretRef: {name: nudgeflow}
            - secretRef: {name: nudgeflow-server}
          ports: [{name: http, containerPort: 8000}]
          volumeMounts: [{name: workspace, mountPath: /workspace}]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 5, failureThreshold: 120}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 30, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata:
  name: server
spec:
  selector: {app.kubernetes.io/name: server}
  ports: [{name: http, port: 8000, targetPort: http}]
