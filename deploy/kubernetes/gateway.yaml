# Gateways for the service chat. It wants a Secret moorage-gateway with MOORAGE_TOKEN.
# Each keeps its name and its folder, so that after a crash it takes over from itself.
apiVersion: v1
kind: Service
metadata: {name: chat, namespace: moorage}
spec:
  selector: {app: moorage-gateway}
  ports: [{name: http, port: 7448}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: moorage-gateway, namespace: moorage}
spec:
  serviceName: chat
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: moorage-gateway}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  template:
    metadata: {labels: {app: moorage-gateway}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80 # longer than the sleep and --stop-timeout
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: localhost/moorage # built from deploy/Dockerfile; name your own copy
          args: [gateway, --service, chat, --listen, "0.0.0.0:7448", --policy, prefix-aware]
          env: [{name: MOORAGE_URL, value: "http://moorage:7447"}]
          envFrom: [{secretRef: {name: moorage-gateway}}]
          volumeMounts: [{name: data, mountPath: /data}]
          lifecycle: {preStop: {sleep: {seconds: 5}}} # until the Service has stopped sending to it
          readinessProbe: {httpGet: {path: /-/healthz, port: 7448}, periodSeconds: 2}
          resources: {requests: {cpu: "1", memory: 256Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
