{{/* Of every object. Helm keeps a release to 53 characters, so this fits a label too. */}}
{{- define "moorage.name" -}}
{{ .Release.Name }}-scheduler
{{- end }}
