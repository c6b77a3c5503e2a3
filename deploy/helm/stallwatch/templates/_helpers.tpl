{{/* A StatefulSet's name may have at most 52 characters. */}}
{{- define "stallwatch.name" -}}
{{- ternary .Release.Name (printf "%s-stallwatch" .Release.Name) (contains "stallwatch" .Release.Name) | trunc 43 | trimSuffix "-" -}}
{{- end }}

{{- define "stallwatch.tokenSecret" -}}
{{- .Values.detector.tokenSecret | default (printf "%s-token" (include "stallwatch.name" .)) -}}
{{- end }}

{{- define "stallwatch.detectorHost" -}}
{{ include "stallwatch.name" . }}-detector.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "stallwatch.scheme" -}}
{{ if .Values.tls.secret }}https{{ else }}http{{ end }}
{{- end }}

{{/* The next four take (list $ COMPONENT). */}}
{{- define "stallwatch.selector" -}}
app.kubernetes.io/name: stallwatch
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "stallwatch.metadata" -}}
name: {{ include "stallwatch.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "stallwatch.selector" . | nindent 2 }}
{{- end }}

{{- define "stallwatch.pod" -}}
{{- $values := index (first .).Values (last .) -}}
{{- /* Service links would add STALLWATCH_ variables, which would be read as settings. */ -}}
enableServiceLinks: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key := list "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "stallwatch.container" -}}
{{- $values := index (first .).Values (last .) -}}
image: {{ $values.image | default (first .).Values.image.name | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
resources: {{ toJson $values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with $values.capabilities }}
    add: {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "stallwatch.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes (list PATH SCHEME). The limits are generous, so that a busy node does not get the pod killed. */}}
{{- define "stallwatch.probes" -}}
{{- $get := dict "path" (first .) "port" "http" "scheme" (upper (last .)) | toJson -}}
startupProbe: {httpGet: {{ $get }}, timeoutSeconds: 5, periodSeconds: 2, failureThreshold: 150}
readinessProbe: {httpGet: {{ $get }}, timeoutSeconds: 4, periodSeconds: 5, failureThreshold: 3}
livenessProbe: {httpGet: {{ $get }}, timeoutSeconds: 10, periodSeconds: 20, failureThreshold: 6}
{{- end }}

{{/* The settings that a client of the detector needs. */}}
{{- define "stallwatch.clientEnv" -}}
- {name: STALLWATCH_DETECTOR, value: "{{ include "stallwatch.scheme" . }}://{{ include "stallwatch.detectorHost" . }}:8747"}
- {name: STALLWATCH_TOKEN_FILE, value: /etc/stallwatch/token/token}
{{- if .Values.tls.ca }}
- {name: STALLWATCH_TLS_CA, value: /etc/stallwatch/ca/ca.crt}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT), which is also the name of its login. */}}
{{- define "stallwatch.busEnv" -}}
{{- $root := first . -}}
{{- $name := include "stallwatch.name" $root -}}
{{- if $root.Values.bus.urlSecret -}}
- {name: STALLWATCH_BUS, valueFrom: {secretKeyRef: {name: "{{ $root.Values.bus.urlSecret }}-{{ last . }}", key: url}}}
{{- else -}}
- {name: STALLWATCH_BUS_PASSWORD, valueFrom: {secretKeyRef: {name: {{ $name }}-bus-{{ last . }}, key: password}}}
- name: STALLWATCH_BUS
  value: "{{ if $root.Values.tls.secret }}tls{{ else }}nats{{ end }}://{{ last . }}:$(STALLWATCH_BUS_PASSWORD)@{{ $name }}-bus.{{ $root.Release.Namespace }}.svc:4222"
{{- end }}
{{- end }}

{{- define "stallwatch.clientMounts" -}}
- {name: token, mountPath: /etc/stallwatch/token, readOnly: true}
- {name: tmp, mountPath: /tmp}
{{- if .Values.tls.ca }}
- {name: ca, mountPath: /etc/stallwatch/ca, readOnly: true}
{{- end }}
{{- end }}

{{- define "stallwatch.clientVolumes" -}}
- {name: tmp, emptyDir: {}}
{{- if .Values.tls.ca }}
- {name: ca, configMap: {name: {{ include "stallwatch.name" . }}-ca}}
{{- end }}
{{- end }}

{{/* The same, for a client that also serves. */}}
{{- define "stallwatch.serverEnv" -}}
{{ include "stallwatch.clientEnv" . }}
{{- if .Values.tls.secret }}
- {name: STALLWATCH_TLS_CERT, value: /etc/stallwatch/tls/tls.crt}
- {name: STALLWATCH_TLS_KEY, value: /etc/stallwatch/tls/tls.key}
{{- end }}
{{- end }}

{{- define "stallwatch.serverMounts" -}}
{{ include "stallwatch.clientMounts" . }}
{{- if .Values.tls.secret }}
- {name: tls, mountPath: /etc/stallwatch/tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "stallwatch.serverVolumes" -}}
{{ include "stallwatch.clientVolumes" . }}
{{- with .Values.tls.secret }}
- {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
{{- end }}
{{- end }}
