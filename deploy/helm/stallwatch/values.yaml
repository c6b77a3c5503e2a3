image:
  # The image's name, with its registry and tag. No image is published, so build one from deploy/Dockerfile.
  name: stallwatch
  pullPolicy: IfNotPresent
  pullSecrets: []

# Whether evictions are only recorded (dry-run), wait for a person (approve) or go ahead (auto).
# The detector gets the permissions to evict only in the last two.
mode: dry-run
# Lets the detector suspend a Job that fails at each restart. This grants it permission to patch every Job.
suspendJobs: false

# The address on which all parts listen. Use "[::]" if pods have only IPv6.
listenHost: 0.0.0.0

tls:
  # A kubernetes.io/tls Secret for the detector and the explorer. It must name RELEASE-detector.NAMESPACE.svc,
  # and with the chart's own bus, RELEASE-bus.NAMESPACE.svc.
  secret: ""
  # The certificate's authority, as PEM. It is a separate value, so that no GPU node gets the Secret with the key.
  ca: ""

detector:
  # One replica is active, and the rest are standbys. With the bus, all share the work.
  # More than one needs databaseSecret.
  replicas: 1
  # A Secret whose key `url` is a postgresql:// URL. Without one, SQLite is kept on a volume.
  databaseSecret: ""
  # A Secret whose key `token` is the detector's own token. Without one, the chart generates it.
  tokenSecret: ""
  # A Secret of environment variables, such as STALLWATCH_WEBHOOK, STALLWATCH_WEBHOOK_SECRET and
  # STALLWATCH_ROUTES__NAME__URL.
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

bus:
  # Lets the detectors share the fleet over NATS. docs/operations.md says when a site needs that.
  enabled: false
  # To use your own NATS: the start of the names of two Secrets, NAME-detector and NAME-exporter, whose key `url` is a
  # nats:// or tls:// URL with a login. Without it, the chart runs NATS and generates the logins.
  urlSecret: ""
  image: nats:2.10-alpine
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {cpu: "4", memory: 4Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

exporter:
  # Set this to `nvidia` if NVIDIA's runtime is not the default one.
  runtimeClassName: ""
  # The file on the node that holds the kernel log. Only a privileged container could open /dev/kmsg.
  kernelLog: /var/log/kern.log
  # The kubelet's log directory. The names in it give each pod's namespace and name.
  podLogs: /var/log/pods
  # docs/kubernetes.md says what is lost without each of these.
  capabilities: [SYS_PTRACE, DAC_OVERRIDE, FOWNER, KILL]
  podSecurityContext:
    # The runtime's default profile would refuse, and log, each access to a process outside that profile.
    appArmorProfile: {type: Unconfined}
  env: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: "1", memory: 1Gi}
  priorityClassName: ""
  nodeSelector: {}
  # An evicted node has a taint, and must still be monitored.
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
  # A Secret whose key `token` holds the output of `stallwatch token viewer prometheus`.
  tokenSecret: stallwatch-prometheus
  labels: {}

prometheusRule:
  enabled: false
  labels: {}

dashboards:
  enabled: false
  # The labels by which Grafana's sidecar finds dashboards.
  labels: {grafana_dashboard: "1"}
