apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolway.metadata" . | nindent 2 }}
data:
  config.yaml: {{ .Values.config | quote }}
  {{- with .Values.pins }}
  pins.json: {{ . | quote }}
  {{- end }}
