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
      summary: No active detector is scraped, so no job is judged.
  - alert: StallwatchDetectorDown
    expr: (max by (job, partition) (max_over_time(stallwatch_detector_active[1d])) unless on (job, partition) stallwatch_detector_active == 1) and on () stallwatch_detector_active == 1
    for: 2m
    labels:
      severity: page
    annotations:
      summary: Partition {{ $labels.partition }} has no active detector.
  - alert: StallwatchStandbyDown
    expr: max_over_time(stallwatch_detector_active[1d]) and on (job, instance) up == 0 and on (job, partition) stallwatch_detector_active == 1
    for: 15m
    labels:
      severity: ticket
    annotations:
      summary: The detector at {{ $labels.instance }} is down. Another is active.
  - alert: StallwatchExportersAbsent
    expr: absent(stallwatch_node_info)
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: No exporter is scraped, so the dashboards are empty.
  - alert: StallwatchDetectorFailing
    expr: increase(stallwatch_detector_errors_total{part!="exhibits"}[2m]) > 0
    for: 2m
    labels:
      severity: page
    annotations:
      summary: The detector's {{ $labels.part }} keeps failing. Its log has the cause.
  - alert: StallwatchDetectorUnreachable
    expr: avg(stallwatch_detector_up) < 0.5 and on () stallwatch_watched_gpu_seconds_total
    for: 5m
    labels:
      severity: page
    annotations:
      summary: The detector runs, but most exporters cannot report to it. Check its address and the token.
  - alert: StallwatchExporterSilent
    expr: stallwatch_exporter_up == 0
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: The exporter of {{ $labels.node }} is silent.
  - alert: StallwatchNodeBlind
    expr: stallwatch_node_blind == 1 unless stallwatch_exporter_up == 0
    for: 15m
    labels:
      severity: ticket
    annotations:
      summary: Something on {{ $labels.node }} cannot be read. `stallwatch top` says what.
  - alert: StallwatchRanksBlind
    expr: stallwatch_blind_ranks > 0
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: Ranks of {{ $labels.training_job }} are not seen.
  - alert: StallwatchRouteStuck
    expr: stallwatch_outbox_oldest_age_seconds > 300
    for: 0m
    labels:
      severity: page
    annotations:
      summary: Route {{ $labels.route }} has not delivered for 5 minutes.
  - alert: StallwatchMessageDropped
    expr: increase(stallwatch_notifications_total{result="dropped"}[15m]) > 0
    for: 0m
    labels:
      severity: ticket
    annotations:
      summary: Route {{ $labels.route }} has dropped a message. The detector's log has the cause.
  - alert: StallwatchPageUntold
    expr: (stallwatch_incident_opened_timestamp_seconds{severity="page"} unless on (job, instance) max by (job, instance) (stallwatch_outbox_oldest_age_seconds) <= 300) or (stallwatch_incident_opened_timestamp_seconds{severity="page"} and on (job, instance, incident) stallwatch_incident_unrouted)
    for: 0m
    labels:
      severity: page
    annotations:
      summary: '{{ $labels.kind }}, cause {{ $labels.cause }}: stallwatch incidents {{ $labels.incident }}'
      runbook_url: '{{ with printf "stallwatch_explorer_info{job=%q,instance=%q}" $labels.job $labels.instance | query }}{{ . | first | label "url" }}/runbook?cause={{ $labels.cause }}{{ end }}'
  - alert: StallwatchActionsPaused
    expr: stallwatch_actions_paused == 1
    for: 12h
    labels:
      severity: ticket
    annotations:
      summary: 'Actions are still paused: stallwatch resume'
