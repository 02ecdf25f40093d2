# moorage kube schedule. One replica leads, and the other stands by.
# This is deploy/helm/moorage with its default values, and with the right to evict.
apiVersion: v1
kind: ServiceAccount
metadata: {name: moorage-scheduler, namespace: moorage}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: moorage-scheduler}
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces, persistentvolumes, persistentvolumeclaims]
    verbs: [list, watch]
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/binding, events], verbs: [create]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]} # used only with --preempt
  - {apiGroups: [""], resources: [pods/status, persistentvolumes, persistentvolumeclaims], verbs: [patch]}
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, deviceclasses, resourceclaimtemplates]
    verbs: [list, watch]
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups/status], verbs: [patch]}
  # Older definitions of Volcano's PodGroup have no status subresource.
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [patch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: moorage-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-scheduler}
subjects: [{kind: ServiceAccount, name: moorage-scheduler, namespace: moorage}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: moorage-scheduler, namespace: moorage}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [moorage], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: moorage-scheduler, namespace: moorage}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moorage-scheduler}
subjects: [{kind: ServiceAccount, name: moorage-scheduler, namespace: moorage}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: moorage-scheduler, namespace: moorage}
data:
  # Takes tenants and default_quota. An edit needs no restart. A guarantee needs --preempt.
  settings.yaml: |
    {}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: moorage-scheduler, namespace: moorage}
spec:
  replicas: 2
  selector: {matchLabels: {app: moorage-scheduler}}
  template:
    metadata: {labels: {app: moorage-scheduler}}
    spec:
      serviceAccountName: moorage-scheduler
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: scheduler
          image: localhost/moorage # built from deploy/Dockerfile; name your own copy
          args:
            - kube
            - schedule
            - --name=moorage
            - --strategy=tight
            - --queue-order=arrival
            - --bind-timeout=600s
            - --settings=/etc/moorage/settings.yaml
            - --listen=0.0.0.0:7449
          ports: [{name: metrics, containerPort: 7449}]
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          volumeMounts: [{name: settings, mountPath: /etc/moorage, readOnly: true}]
          resources: {requests: {cpu: 200m, memory: 512Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes: [{name: settings, configMap: {name: moorage-scheduler}}]
