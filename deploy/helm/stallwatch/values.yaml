image:
  # Built from deploy/Dockerfile, with its registry and tag. None is published.
  name: stallwatch
  pullPolicy: IfNotPresent
  pullSecrets: []

# dry-run, approve or auto. Only the last two get the rights to evict.
mode: dry-run
# Also lets it suspend a Job in a restart loop, which takes the right to patch every Job.
suspendJobs: false

# "[::]" where pods have only IPv6.
listenHost: 0.0.0.0

tls:
  # A kubernetes.io/tls Secret for the detector and the explorer. It must name RELEASE-detector.NAMESPACE.svc.
  secret: ""
  # Its authority, as PEM. It is given apart, so that no GPU node is sent the Secret with the key.
  ca: ""

detector:
  # More than one needs databaseSecret. One is active and the rest stand by.
  replicas: 1
  # A Secret whose key `url` is a postgresql:// URL. Without one, SQLite is kept on a volume.
  databaseSecret: ""
  # A Secret whose key `token` is the detector's own. Without one, the chart makes it.
  tokenSecret: ""
  # A Secret of variables, such as STALLWATCH_WEBHOOK, STALLWATCH_WEBHOOK_SECRET and STALLWATCH_ROUTES__NAME__URL.
  envSecret: ""
  # The text of a stallwatch.toml. It goes into a ConfigMap, so keep secrets out.
  settings: ""
  storage:
    size: 5Gi
    className: ""
  env: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {cpu: "2", memory: 4Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

exporter:
  # `nvidia` where NVIDIA's runtime is not the default one.
  runtimeClassName: ""
  # A file of the node with the kernel's lines. Only a privileged container could open /dev/kmsg.
  kernelLog: /var/log/kern.log
  podLogs: /var/log/pods
  capabilities: [SYS_PTRACE, DAC_OVERRIDE, FOWNER, KILL]
  podSecurityContext:
    # The runtime's profile would refuse, and log, each look at a process outside it.
    appArmorProfile: {type: Unconfined}
  env: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: "1", memory: 1Gi}
  priorityClassName: ""
  nodeSelector: {}
  # An evicted node has a taint, and must stay watched.
  tolerations: [{operator: Exists}]
  affinity: {}

explorer:
  enabled: true
  env: []
  resources:
    requests: {cpu: 100m, memory: 384Mi}
    limits: {cpu: "1", memory: 2Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

serviceMonitor:
  enabled: false
  # A Secret whose key `token` is a viewer's.
  tokenSecret: stallwatch-prometheus
  labels: {}

prometheusRule:
  enabled: false
  labels: {}

dashboards:
  enabled: false
  # What Grafana's sidecar looks for.
  labels: {grafana_dashboard: "1"}
