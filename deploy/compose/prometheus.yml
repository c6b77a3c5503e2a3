global:
  scrape_interval: 15s # at most 30s, since the recording rules look back two minutes
  evaluation_interval: 15s
rule_files: [/etc/stallwatch-rules/recordings.yml, /etc/stallwatch-rules/alerts.yml]
scrape_configs:
  - job_name: stallwatch-detector
    honor_labels: true
    authorization: {credentials_file: /secret/token}
    static_configs:
      - targets: ["detector:8747"]
    file_sd_configs:
      - files: [/etc/stallwatch-bus/*.yml] # only with compose.bus.yaml
  - job_name: stallwatch-exporters
    honor_labels: true
    file_sd_configs:
      - files: [exporters.yml]
