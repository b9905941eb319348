{{- if include "toolway.several" . }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "toolway.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "toolway.selector" . | nindent 6 }}
{{- end }}
