{{- define "toolway.name" -}}
{{- ternary .Release.Name (printf "%s-toolway" .Release.Name) (contains "toolway" .Release.Name) -}}
{{- end -}}

{{- define "toolway.selector" -}}
app.kubernetes.io/name: toolway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "toolway.metadata" -}}
name: {{ include "toolway.name" . }}
labels:
  {{- include "toolway.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Not empty if there can be more than one replica. */}}
{{- define "toolway.several" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end -}}
{{- end -}}

{{/* Stops a release that could not work, with the fix. */}}
{{- define "toolway.check" -}}
{{- $config := fromYaml .Values.config -}}
{{- if $config.Error -}}
{{- fail (printf "`config` is not YAML: %s" $config.Error) -}}
{{- end -}}
{{- if not (or $config.auth .Values.secrets.TOOLWAY_KEY .Values.existingSecret) -}}
{{- fail "Anyone in the cluster could run your tools: set secrets.TOOLWAY_KEY or existingSecret, or put `auth` in the config." -}}
{{- end -}}
{{- if and (include "toolway.several" .) (not $config.redis) -}}
{{- fail "Several replicas share their state through Redis: put `redis: ${REDIS_URL}` in the config." -}}
{{- end -}}
{{- if and (include "toolway.several" .) .Values.stateClaim -}}
{{- fail "stateClaim is for one replica; several keep their state in Redis." -}}
{{- end -}}
{{- end -}}

{{/* What a running gateway cannot reload, so that a change to it replaces the pods. */}}
{{- define "toolway.fixedAtStart" -}}
{{- $config := fromYaml .Values.config -}}
{{- $server := $config.server | default dict -}}
{{- $telemetry := $config.telemetry | default dict -}}
{{- list $config.redis $server.state_dir $telemetry.traces .Values.secrets .Values.pins | toJson | sha256sum -}}
{{- end -}}
