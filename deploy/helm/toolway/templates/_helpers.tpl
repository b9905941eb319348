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
{{- if and (kindIs "map" $config.auth) (not $config.redis) (not .Values.stateClaim) -}}
{{- if and $config.auth.login (not (has (toString $config.auth.login) (list "false" "no" "off"))) -}}
{{- fail "Sign-ins would end with each pod: set stateClaim, or put `redis: ${REDIS_URL}` in the config." -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/*
Not empty if the chart is to make the encryption key. Without Redis the gateway makes its own beside the vault,
and another key would lock it out of what it has stored.
*/}}
{{- define "toolway.makesKey" -}}
{{- $config := fromYaml .Values.config -}}
{{- $server := $config.server | default dict -}}
{{- $given := or $server.encryption_key .Values.secrets.TOOLWAY_ENCRYPTION_KEY .Values.env.TOOLWAY_ENCRYPTION_KEY -}}
{{- if and $config.redis (not $given) }}true{{ end -}}
{{- end -}}

{{/* The grace period, raised to cover the pause, the config's drain, and ten seconds to stop the upstreams. */}}
{{- define "toolway.gracePeriod" -}}
{{- $server := (fromYaml .Values.config).server | default dict -}}
{{- $drain := $server.drain_timeout | default 60 | toString -}}
{{- $seconds := 60 -}}
{{- if regexMatch "^[0-9.]+ ?(ms|s|m|h|d)?$" $drain -}}
{{- $units := dict "ms" 0.001 "" 1 "s" 1 "m" 60 "h" 3600 "d" 86400 -}}
{{- $seconds = mulf (regexFind "[0-9.]+" $drain) (get $units (regexFind "[a-z]+" $drain)) | ceil -}}
{{- end -}}
{{- max .Values.terminationGracePeriodSeconds (add .Values.preStopSeconds $seconds 10) -}}
{{- end -}}

{{/* What a running gateway cannot reload, so that a change to it replaces the pods. */}}
{{- define "toolway.fixedAtStart" -}}
{{- $config := fromYaml .Values.config -}}
{{- $server := $config.server | default dict -}}
{{- $telemetry := $config.telemetry | default dict -}}
{{- list $config.redis $server.state_dir $server.encryption_key $telemetry.traces .Values.secrets .Values.pins | toJson | sha256sum -}}
{{- end -}}
