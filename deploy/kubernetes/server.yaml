# Two servers on PostgreSQL. It wants drainer.yaml, and a Secret moorage-server with MOORAGE_DB and
# MOORAGE_TOKEN. It speaks plain HTTP, so end TLS before it for callers outside the cluster.
apiVersion: v1
kind: Service
metadata: {name: moorage, namespace: moorage}
spec:
  selector: {app: moorage-server}
  ports: [{name: api, port: 7447}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: moorage-server, namespace: moorage}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: moorage-server}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: moorage-server, namespace: moorage}
spec:
  replicas: 2
  selector: {matchLabels: {app: moorage-server}}
  template:
    metadata: {labels: {app: moorage-server}}
    spec:
      serviceAccountName: moorage-server
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      volumes: [{name: data, emptyDir: {}}]
      containers:
        - name: server
          image: localhost/moorage # built from deploy/Dockerfile; name your own copy
          args: [serve, --listen, "0.0.0.0:7447", --advertise, "http://$(POD_IP):7447", --kubeconfig, in-cluster]
          env: [{name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
          envFrom: [{secretRef: {name: moorage-server}}]
          volumeMounts: [{name: data, mountPath: /data}]
          readinessProbe: {httpGet: {path: /readyz, port: 7447}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /healthz, port: 7447}, timeoutSeconds: 10, failureThreshold: 6}
          resources: {requests: {cpu: "1", memory: 512Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
