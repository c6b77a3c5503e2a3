{{- if .Values.serviceMonitor.enabled }}
{{- range $component := list "detector" "exporter" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "stallwatch.metadata" (list $ $component) | nindent 2 }}
    {{- with $.Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "stallwatch.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: http
      interval: 15s # the recording rules look back two minutes
      honorLabels: true # a `node` label of the target must not replace Stallwatch's
      {{- if eq $component "detector" }}
      authorization: {credentials: {name: {{ quote $.Values.serviceMonitor.tokenSecret }}, key: token}}
      {{- if $.Values.tls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "stallwatch.detectorHost" $ }}
        {{- if $.Values.tls.ca }}
        ca: {configMap: {name: {{ include "stallwatch.name" $ }}-ca, key: ca.crt}}
        {{- end }}
      {{- end }}
      {{- end }}
{{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "stallwatch.metadata" (list . "rules") | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- range list "files/recordings.yml" "files/alerts.yml" }}
    {{- ($.Files.Get . | fromYaml).groups | required (printf "%s is missing: it is a link into grafana/" .) | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
{{- if .Values.dashboards.enabled }}
{{- range $path, $content := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stallwatch.metadata" (list $ (printf "dashboard-%s" (base $path | trimSuffix ".json"))) | nindent 2 }}
    {{- with $.Values.dashboards.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  stallwatch-{{ base $path }}: {{ toString $content | toJson }}
{{- else }}
{{- fail "files/dashboards is missing: it is a link into grafana/" }}
{{- end }}
{{- end }}
