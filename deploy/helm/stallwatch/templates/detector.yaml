{{- $name := include "stallwatch.name" . }}
{{- $self := list . "detector" }}
{{- $values := .Values.detector }}
{{- if and (gt (int $values.replicas) 1) (not $values.databaseSecret) }}
{{- fail "detector.replicas above 1 needs PostgreSQL: set detector.databaseSecret" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "stallwatch.metadata" $self | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  serviceName: {{ $name }}-detector
  podManagementPolicy: Parallel # otherwise a pod with a bad setting would block the upgrade that fixes it
  selector:
    matchLabels:
      {{- include "stallwatch.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "stallwatch.selector" $self | nindent 8 }}
      annotations:
        checksum/settings: {{ sha256sum $values.settings | quote }}
    spec:
      serviceAccountName: {{ $name }}-detector
      {{- include "stallwatch.pod" $self | nindent 6 }}
      {{- include "stallwatch.unprivileged" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "stallwatch.selector" $self | nindent 14 }}
      containers:
        - name: detector
          command: [stallwatch, detector, "--listen={{ .Values.listenHost }}:8747", --backend=kubernetes, "--mode={{ .Values.mode }}"]
          {{- include "stallwatch.container" $self | nindent 10 }}
          ports: [{name: http, containerPort: 8747}]
          # A standby never passes /readyz, so that probe would block every rollout. Clients skip standbys themselves.
          {{- include "stallwatch.probes" (list "/healthz" (include "stallwatch.scheme" .)) | nindent 10 }}
          {{- with $values.envSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          env:
            - {name: STALLWATCH_EXPORTER_ACCOUNT, value: "{{ .Release.Namespace }}/{{ $name }}-exporter"}
            - {name: STALLWATCH_CONFIG, value: /etc/stallwatch/settings/stallwatch.toml}
            - {name: STALLWATCH_STATE_DIR, value: /var/lib/stallwatch}
            {{- with $values.databaseSecret }}
            - {name: STALLWATCH_DATABASE, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}}
            {{- end }}
            {{- include "stallwatch.serverEnv" . | nindent 12 }}
            {{- if (.Values.bus).enabled }}
            {{- include "stallwatch.busEnv" $self | nindent 12 }}
            {{- end }}
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/stallwatch}
            - {name: settings, mountPath: /etc/stallwatch/settings, readOnly: true}
            {{- include "stallwatch.serverMounts" . | nindent 12 }}
      volumes:
        {{- if $values.databaseSecret }}
        - {name: state, emptyDir: {}}
        {{- else }}
        - {name: state, persistentVolumeClaim: {claimName: {{ $name }}-state}}
        {{- end }}
        - {name: settings, configMap: {name: {{ $name }}-settings}}
        - {name: token, secret: {secretName: {{ include "stallwatch.tokenSecret" . | quote }}, defaultMode: 0440}}
        {{- include "stallwatch.serverVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stallwatch.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "stallwatch.selector" $self | nindent 4 }}
  ports: [{name: http, port: 8747, targetPort: http}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stallwatch.metadata" (list . "settings") | nindent 2 }}
data:
  stallwatch.toml: {{ toJson $values.settings }}
{{- if not $values.databaseSecret }}
---
# This is not a claim template, because a StatefulSet cannot drop one, and so could never move to PostgreSQL.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "stallwatch.metadata" (list . "state") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # the database records which nodes are evicted
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ $values.storage.size | quote }}}}
  {{- with $values.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- if gt (int $values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "stallwatch.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "stallwatch.selector" $self | nindent 6 }}
{{- end }}
