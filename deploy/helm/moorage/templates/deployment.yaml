{{- $name := include "moorage.name" . -}}
apiVersion: apps/v1
kind: Deployment
metadata: { name: {{ $name }}, namespace: {{ quote .Release.Namespace }} }
spec:
  replicas: {{ .Values.replicas }}
  selector: { matchLabels: { app: {{ $name }} } }
  template:
    metadata:
      labels: { app: {{ $name }} }
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: scheduler
          image: {{ quote .Values.image }}
          args:
            - kube
            - schedule
            - {{ print "--name=" .Values.schedulerName | quote }}
            - {{ print "--strategy=" .Values.strategy | quote }}
            - --queue-order={{ .Values.queueOrder }}
            {{- if .Values.preempt }}
            - --preempt
            - --victim-order={{ .Values.victimOrder }}
            - {{ print "--max-grace=" .Values.maxGrace | quote }}
            {{- end }}
            - {{ print "--bind-timeout=" .Values.bindTimeout | quote }}
            - --settings=/etc/moorage/settings.yaml
            - --listen=0.0.0.0:{{ .Values.port }}
          {{- with .Values.dashboardSecret }}
          env: [{ name: MOORAGE_DASHBOARD_TOKEN, valueFrom: { secretKeyRef: { name: {{ quote . }}, key: token } } }]
          {{- end }}
          ports: [{ name: metrics, containerPort: {{ .Values.port }} }]
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          {{- /* The whole directory: a file mounted by subPath never sees an edit. */}}
          volumeMounts: [{name: settings, mountPath: /etc/moorage, readOnly: true}]
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes: [{ name: settings, configMap: { name: {{ $name }} } }]
