# Generated from dashboards/grafana by `make grafana`.
groups:
- name: stallwatch-alerts
  rules:
  - alert: StallwatchDetectorAbsent
    expr: absent(stallwatch_detector_active == 1)
    for: 2m
    labels:
      severity: page
    annotations:
      summary: Prometheus finds no active Stallwatch detector, so jobs may not be monitored. Check that one is running.
  - alert: StallwatchDetectorDown
    expr: (max by (job, partition) (max_over_time(stallwatch_detector_active[1d])) unless on (job, partition) stallwatch_detector_active == 1) and on () stallwatch_detector_active == 1
    for: 2m
    labels:
      severity: page
    annotations:
      summary: Partition {{ $labels.partition }} has no active detector, so its jobs are not monitored.
  - alert: StallwatchStandbyDown
    expr: max_over_time(stallwatch_detector_active[1d]) and on (job, instance) up == 0 and on (job, partition) stallwatch_detector_active == 1
    for: 15m
    labels:
      severity: ticket
    annotations:
      summary: The detector at {{ $labels.instance }} is down. Another is active, so jobs are still monitored.
  - alert: StallwatchExportersAbsent
    expr: absent(stallwatch_node_info)
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: Prometheus finds no Stallwatch exporter, so the dashboards are empty. Check its scrape targets.
  - alert: StallwatchDetectorFailing
    expr: increase(stallwatch_detector_errors_total{part!="exhibits",relayed=""}[2m]) > 0
    for: 2m
    labels:
      severity: page
    annotations:
      summary: The detector's {{ $labels.part }} keeps failing. Its log has the cause.
  - alert: StallwatchDetectorUnreachable
    expr: avg(stallwatch_detector_up) < 0.5 and on () stallwatch_watched_gpu_seconds_total{relayed=""}
    for: 5m
    labels:
      severity: page
    annotations:
      summary: The detector is running, but most exporters cannot report to it. Check their detector URL and token.
  - alert: StallwatchExporterSilent
    expr: stallwatch_exporter_up{relayed=""} == 0
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: No report from the exporter on {{ $labels.node }}. Check that the node and its exporter are up.
  - alert: StallwatchNodeBlind
    expr: stallwatch_node_blind{relayed=""} == 1 unless stallwatch_exporter_up{relayed=""} == 0
    for: 15m
    labels:
      severity: ticket
    annotations:
      summary: '{{ $labels.node }} is not fully monitored. `stallwatch top` says what cannot be read.'
  - alert: StallwatchRanksBlind
    expr: stallwatch_blind_ranks{relayed=""} > 0
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: Some ranks of {{ $labels.training_job }} are not monitored. `stallwatch top` says why.
  - alert: StallwatchRouteStuck
    expr: stallwatch_outbox_oldest_age_seconds{relayed=""} > 300
    for: 0m
    labels:
      severity: page
    annotations:
      summary: Route {{ $labels.route }} has had a notification waiting for over 5 minutes. Check its receiver.
  - alert: StallwatchMessageDropped
    expr: increase(stallwatch_notifications_total{result="dropped",relayed=""}[15m]) > 0
    for: 0m
    labels:
      severity: ticket
    annotations:
      summary: Route {{ $labels.route }} has given up on a notification. The detector's log has the cause.
  - alert: StallwatchPageUntold
    expr: (stallwatch_incident_opened_timestamp_seconds{severity="page",relayed=""} unless on (job, instance) max by (job, instance) (stallwatch_outbox_oldest_age_seconds{relayed=""}) <= 300) or (stallwatch_incident_opened_timestamp_seconds{severity="page",relayed=""} and on (job, instance, incident) stallwatch_incident_unrouted{relayed=""})
    for: 0m
    labels:
      severity: page
    annotations:
      summary: 'A page may have reached nobody: {{ $labels.kind }}, with cause {{ $labels.cause }}. Run: stallwatch incidents {{ $labels.incident }}'
      runbook_url: '{{ with printf "stallwatch_explorer_info{job=%q,instance=%q}" $labels.job $labels.instance | query }}{{ . | first | label "url" }}/runbook?cause={{ $labels.cause }}{{ end }}'
  - alert: StallwatchActionsPaused
    expr: stallwatch_actions_paused{relayed=""} == 1
    for: 12h
    labels:
      severity: ticket
    annotations:
      summary: 'Evictions have been paused for 12 hours. To end the pause: stallwatch resume'
