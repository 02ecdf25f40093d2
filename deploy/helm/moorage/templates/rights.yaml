{{- $name := include "moorage.name" . }}
{{- $namespace := quote .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata: { name: {{ $name }}, namespace: {{ $namespace }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: {{ $name }} }
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces, persistentvolumes, persistentvolumeclaims]
    verbs: [list, watch]
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/binding, events], verbs: [create]}
  {{- if .Values.preempt }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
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
metadata: { name: {{ $name }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }} }
subjects: [{ kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }} }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: {{ $name }}, namespace: {{ $namespace }} }
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ quote .Values.schedulerName }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: {{ $name }}, namespace: {{ $namespace }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects: [{ kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }} }]
