apiVersion: v1
kind: ServiceAccount
metadata:
  name: launcher
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: launcher
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, list, watch]
  - apiGroups: [""]
    resources: [pods, pods/log]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: launcher}
subjects: [{kind: ServiceAccount, name: launcher}]
---
# The flow reads why a pod fails, and deletes the Jobs that it gives up.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flow
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flow
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [delete, list]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flow
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flow}
subjects: [{kind: ServiceAccount, name: flow}]
