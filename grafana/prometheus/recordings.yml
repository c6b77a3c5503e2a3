# Generated from dashboards/grafana by `make grafana`.
groups:
- name: stallwatch-recordings
  rules:
  - record: training_job:stallwatch_step_seconds:mean
    expr: 1 / (max by (training_job) (deriv(stallwatch_rank_steps_total[2m]) unless resets(stallwatch_rank_steps_total[2m]) > 0) > 0)
  - record: rank:stallwatch_own_time:ratio
    expr: sum by (training_job, rank) (rate(stallwatch_rank_time_seconds_total{part!="blocked"}[2m])) / (sum by (training_job, rank) (rate(stallwatch_rank_time_seconds_total[2m])) > 0)
  - record: rank:stallwatch_lateness_seconds:mean
    expr: (rank:stallwatch_own_time:ratio - on (training_job) group_left quantile by (training_job) (0.5, rank:stallwatch_own_time:ratio)) * on (training_job) group_left training_job:stallwatch_step_seconds:mean
  - record: rank:stallwatch_all_reduce_seconds:rate2m
    expr: sum by (training_job, rank) (rate(stallwatch_collective_duration_seconds_sum{op=~"all_reduce.*"}[2m]))
  - record: training_job:stallwatch_all_reduce_seconds:min
    expr: min by (training_job) (rank:stallwatch_all_reduce_seconds:rate2m / (sum by (training_job, rank) (rate(stallwatch_collective_duration_seconds_count{op=~"all_reduce.*"}[2m])) > 0))
  - record: training_job:stallwatch_all_reduce_seconds:max
    expr: max by (training_job) (rank:stallwatch_all_reduce_seconds:rate2m / (sum by (training_job, rank) (rate(stallwatch_collective_duration_seconds_count{op=~"all_reduce.*"}[2m])) > 0))
  - record: training_job:stallwatch_bus_bytes_per_second:max
    expr: max by (training_job) (sum by (training_job, rank) (rate(stallwatch_all_reduce_bus_bytes_total[2m])) / (rank:stallwatch_all_reduce_seconds:rate2m > 0))
  - record: training_job_op:stallwatch_collective_seconds:mean
    expr: sum by (training_job, op) (rate(stallwatch_collective_duration_seconds_sum[2m])) / (sum by (training_job, op) (rate(stallwatch_collective_duration_seconds_count[2m])) > 0)
  - record: training_job_node:stallwatch_ranks:count
    expr: count by (training_job, node) (stallwatch_rank_info)
  - record: port:stallwatch_transmit_bytes:rate2m
    expr: max by (node, device, port) (sum without (file) (rate(stallwatch_infiniband_transmit_bytes_total[2m])) * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_receive_bytes:rate2m
    expr: max by (node, device, port) (sum without (file) (rate(stallwatch_infiniband_receive_bytes_total[2m])) * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_retransmissions:rate2m
    expr: max by (node, device, port) (sum without (file) (rate(stallwatch_infiniband_retransmissions_total[2m])) * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_congestion_events:rate2m
    expr: max by (node, device, port) (sum without (file) (rate(stallwatch_infiniband_congestion_events_total[2m])) * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_transmit_wait_ticks:rate2m
    expr: max by (node, device, port) (sum without (file) (rate(stallwatch_infiniband_transmit_wait_ticks_total[2m])) * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_link_errors:rate2m
    expr: max by (node, device, port) (sum without (file) (rate(stallwatch_infiniband_link_errors_total[2m])) * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_discards:rate2m
    expr: max by (node, device, port) (sum without (file) (rate(stallwatch_infiniband_discards_total[2m])) * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_link_downed:rate2m
    expr: max by (node, device, port) (sum without (file) (rate(stallwatch_infiniband_link_downed_total[2m])) * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_line_rate_bytes_per_second:max
    expr: max by (node, device, port) (stallwatch_infiniband_rate_bytes_per_second * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_up:max
    expr: max by (node, device, port) (stallwatch_infiniband_up * on (job, instance) group_left (node) stallwatch_node_info)
  - record: port:stallwatch_line_use:ratio
    expr: ((port:stallwatch_transmit_bytes:rate2m > port:stallwatch_receive_bytes:rate2m) or port:stallwatch_receive_bytes:rate2m) / (port:stallwatch_line_rate_bytes_per_second:max > 0)
  - record: node:stallwatch_retransmissions:rate2m
    expr: sum by (node) (port:stallwatch_retransmissions:rate2m)
