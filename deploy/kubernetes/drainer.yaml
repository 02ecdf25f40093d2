# What a server needs to cordon and evict, for moorage serve --kubeconfig.
apiVersion: v1
kind: ServiceAccount
metadata: {name: moorage-server, namespace: moorage}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: moorage-drainer}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: moorage-drainer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-drainer}
subjects: [{kind: ServiceAccount, name: moorage-server, namespace: moorage}]
