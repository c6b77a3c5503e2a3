{{- $name := include "stallwatch.name" . }}
{{- $self := list . "bus" }}
{{- if and (.Values.bus).enabled (not (.Values.bus).urlSecret) }}
{{- $_ := required "bus.image is missing: from an older chart, upgrade with --reset-then-reuse-values" .Values.bus.image }}
{{- $settings := .Files.Get "files/nats.conf" | required "files/nats.conf is missing: it is a link into deploy/" }}
{{- range $user := list "detector" "exporter" }}
{{- $earlier := lookup "v1" "Secret" $.Release.Namespace (printf "%s-bus-%s" $name $user) }}
---
# Each login has a Secret of its own, so that no GPU node gets the detectors'.
apiVersion: v1
kind: Secret
metadata:
  {{- include "stallwatch.metadata" (list $ (printf "bus-%s" $user)) | nindent 2 }}
data:
  password: {{ dig "data" "password" (randAlphaNum 48 | b64enc) $earlier | quote }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stallwatch.metadata" $self | nindent 2 }}
data:
  nats.conf: {{ toJson $settings }}
---
# NATS keeps nothing that must outlast it, so it needs no volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stallwatch.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # two servers that do not know of each other would split the fleet
  selector:
    matchLabels:
      {{- include "stallwatch.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "stallwatch.selector" $self | nindent 8 }}
      annotations:
        checksum/settings: {{ sha256sum $settings | quote }}
    spec:
      automountServiceAccountToken: false
      {{- include "stallwatch.pod" $self | nindent 6 }}
      {{- include "stallwatch.unprivileged" . | nindent 6 }}
      containers:
        - name: nats
          command:
            - nats-server
            - --config=/etc/nats/nats.conf
            - --store_dir=/tmp
            - --addr={{ trimAll "[]" .Values.listenHost }}
            {{- if .Values.tls.secret }}
            - --tls
            - --tlscert=/etc/stallwatch/tls/tls.crt
            - --tlskey=/etc/stallwatch/tls/tls.key
            {{- end }}
          {{- include "stallwatch.container" $self | nindent 10 }}
          ports: [{name: nats, containerPort: 4222}]
          readinessProbe: {tcpSocket: {port: nats}, periodSeconds: 5}
          env:
            {{- range $user := list "detector" "exporter" }}
            - {name: {{ upper $user }}, valueFrom: {secretKeyRef: {name: {{ $name }}-bus-{{ $user }}, key: password}}}
            - {name: NATS_{{ upper $user }}_PASSWORD, value: '"$({{ upper $user }})"'}
            {{- end }}
          volumeMounts:
            - {name: settings, mountPath: /etc/nats, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/stallwatch/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}-bus}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.tls.secret }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stallwatch.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "stallwatch.selector" $self | nindent 4 }}
  ports: [{name: nats, port: 4222, targetPort: nats}]
{{- end }}
