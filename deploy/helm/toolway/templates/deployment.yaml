{{- include "toolway.check" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolway.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if .Values.stateClaim }}
  strategy: {type: Recreate}  # Two pods must not write to one state folder.
  {{- else }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "toolway.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolway.selector" . | nindent 8 }}
      annotations:
        checksum/fixed-at-start: {{ include "toolway.fixedAtStart" . | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "toolway.gracePeriod" . }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "toolway.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # Otherwise each start would open the token files to the group.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: toolway
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          ports:
            - {name: http, containerPort: 8000}
          {{- with .Values.env }}
          env:
            {{- range $name, $value := . }}
            - {name: {{ $name | quote }}, value: {{ $value | quote }}}
            {{- end }}
          {{- end }}
          {{- if or .Values.secrets .Values.existingSecret (include "toolway.makesKey" .) }}
          envFrom:
            {{- if include "toolway.makesKey" . }}
            # It comes first, so that a key in existingSecret wins.
            - secretRef: {name: {{ include "toolway.name" . }}-encryption}
            {{- end }}
            {{- with .Values.existingSecret }}
            - secretRef: {name: {{ . | quote }}}
            {{- end }}
            {{- if .Values.secrets }}
            - secretRef: {name: {{ include "toolway.name" . }}}
            {{- end }}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ .Values.preStopSeconds | quote }}]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/toolway, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.pins }}
            - {name: config, mountPath: /state/pins.json, subPath: pins.json, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "toolway.name" . }}}
        - name: cache
          emptyDir: {sizeLimit: {{ .Values.cacheSizeLimit }}}
        - name: state
          {{- if .Values.stateClaim }}
          persistentVolumeClaim: {claimName: {{ .Values.stateClaim | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
