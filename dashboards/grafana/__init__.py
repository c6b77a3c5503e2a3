"""The source of `grafana/`. `make grafana` writes it anew."""
