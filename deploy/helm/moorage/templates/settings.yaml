{{- range .Values.settings.tenants }}
{{- if and .guarantee (not $.Values.preempt) }}
{{- fail (printf "the tenant %v has a guarantee, which only preemption can keep; set preempt to true" .name) }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: { name: {{ include "moorage.name" . }}, namespace: {{ quote .Release.Namespace }} }
data:
  settings.yaml: |
    {{- toYaml .Values.settings | nindent 4 }}
