# The exporters that Prometheus scrapes, such as "node-1:8748". A change needs no restart.
- targets: []
