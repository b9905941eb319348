{{- if include "toolway.makesKey" . }}
{{- $name := printf "%s-encryption" (include "toolway.name" .) }}
{{- $stored := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
# Without this key the sign-ins in Redis are lost. So it outlives a rollback and an uninstall, and the cluster
# refuses a new one from a tool that renders the chart without reading the cluster.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "toolway.selector" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
immutable: true
data:
  TOOLWAY_ENCRYPTION_KEY: {{ $stored.TOOLWAY_ENCRYPTION_KEY | default (randAlphaNum 64 | b64enc) | quote }}
{{- end }}
