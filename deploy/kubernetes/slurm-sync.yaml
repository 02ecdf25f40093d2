# moorage slurm sync, for the pods labelled app=slurmd in the namespace slurm.
# It wants a Secret moorage-slurm there, whose key "token" is a JWT of a Slurm administrator.
apiVersion: v1
kind: ServiceAccount
metadata: {name: moorage-slurm-sync, namespace: slurm}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: moorage-slurm-sync}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: moorage-slurm-sync}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-slurm-sync}
subjects: [{kind: ServiceAccount, name: moorage-slurm-sync, namespace: slurm}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: moorage-slurm-sync, namespace: slurm}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: moorage-slurm-sync, namespace: slurm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moorage-slurm-sync}
subjects: [{kind: ServiceAccount, name: moorage-slurm-sync, namespace: slurm}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: moorage-slurm-busy, namespace: slurm}
spec:
  minAvailable: 1000000 # more than there are, so none may be evicted, whatever owns them
  selector: {matchLabels: {moorage/slurm-busy: "true"}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: moorage-slurm-sync, namespace: slurm}
spec:
  replicas: 1
  selector: {matchLabels: {app: moorage-slurm-sync}}
  template:
    metadata: {labels: {app: moorage-slurm-sync}}
    spec:
      serviceAccountName: moorage-slurm-sync
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      volumes: [{name: token, secret: {secretName: moorage-slurm}}]
      containers:
        - name: sync
          image: localhost/moorage # built from deploy/Dockerfile; name your own copy
          args: [slurm, sync, --selector, app=slurmd]
          env:
            - {name: SLURM_REST_URL, value: "http://slurm-restapi:6820"}
            - {name: SLURM_JWT_FILE, value: /slurm/token}
          volumeMounts: [{name: token, mountPath: /slurm, readOnly: true}]
          resources: {requests: {cpu: 100m, memory: 256Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
