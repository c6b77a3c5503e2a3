{{- $self := list . "exporter" }}
{{- $values := .Values.exporter }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "stallwatch.metadata" $self | nindent 2 }}
spec:
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 10%}}
  selector:
    matchLabels:
      {{- include "stallwatch.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "stallwatch.selector" $self | nindent 8 }}
      annotations:
        checksum/ca: {{ sha256sum .Values.tls.ca | quote }}
    spec:
      serviceAccountName: {{ include "stallwatch.name" . }}-exporter
      hostPID: true # the exporter reaches each container's /dev/shm through /proc
      {{- include "stallwatch.pod" $self | nindent 6 }}
      # Kubernetes gives capabilities only to root.
      {{- $context := dict "runAsUser" 0 "runAsGroup" 0 "seccompProfile" (dict "type" "RuntimeDefault") }}
      securityContext: {{ mergeOverwrite $context $values.podSecurityContext | toJson }}
      containers:
        - name: exporter
          command: [stallwatch, exporter, "--listen={{ .Values.listenHost }}:8748"]
          {{- include "stallwatch.container" $self | nindent 10 }}
          ports: [{name: http, containerPort: 8748}]
          {{- include "stallwatch.probes" (list "/healthz" "http") | nindent 10 }}
          env:
            - {name: STALLWATCH_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: STALLWATCH_STATE_DIR, value: /host/state}
            - {name: STALLWATCH_SYSFS, value: /host/sys}
            - {name: STALLWATCH_POD_LOGS, value: /host/pods}
            {{- with $values.kernelLog }}
            - {name: STALLWATCH_KMSG, value: {{ printf "/host/log/%s" (base .) | quote }}}
            {{- end }}
            # A request for nvidia.com/gpu would take a GPU from the jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- include "stallwatch.clientEnv" . | nindent 12 }}
            {{- if (.Values.bus).enabled }}
            {{- include "stallwatch.busEnv" $self | nindent 12 }}
            {{- end }}
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: state, mountPath: /host/state}
            - {name: pods, mountPath: /host/pods, readOnly: true}
            {{- if $values.kernelLog }}
            - {name: log, mountPath: /host/log, readOnly: true}
            {{- end }}
            {{- include "stallwatch.clientMounts" . | nindent 12 }}
      volumes:
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        # The record of Xids and GPU resets must outlast the pod. It is valid until the node reboots.
        - {name: state, hostPath: {path: /run/stallwatch-exporter, type: DirectoryOrCreate}}
        - {name: pods, hostPath: {path: {{ quote $values.podLogs }}, type: Directory}}
        {{- with $values.kernelLog }}
        # Mount the directory, because a mounted file would not follow log rotation.
        - {name: log, hostPath: {path: {{ dir . | quote }}, type: Directory}}
        {{- end }}
        - name: token
          projected:
            sources: [{serviceAccountToken: {audience: stallwatch, path: token, expirationSeconds: 3600}}]
        {{- include "stallwatch.clientVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stallwatch.metadata" $self | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "stallwatch.selector" $self | nindent 4 }}
  ports: [{name: http, port: 8748, targetPort: http}]
