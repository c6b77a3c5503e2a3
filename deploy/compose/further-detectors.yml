# The detectors that compose.bus.yaml adds. Any of them may be the leader, so Prometheus scrapes all.
- targets: ["detector-2:8747", "detector-3:8747"]
