# All that `stallwatch detector --backend kubernetes` needs. docs/kubernetes.md says what each rule is for.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stallwatch
  namespace: stallwatch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stallwatch
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stallwatch
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: stallwatch
subjects:
  - kind: ServiceAccount
    name: stallwatch
    namespace: stallwatch
