apiVersion: v1
kind: Namespace
metadata:
  name: nudgeflow
  labels: {pod-security.kubernetes.io/enforce: restricted}
