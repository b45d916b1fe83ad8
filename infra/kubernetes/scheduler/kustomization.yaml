# What ../workers and ../jobs share: the namespace, and the scheduler with its workspace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, scheduler.yaml]
