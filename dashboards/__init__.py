"""What operators look at: the explorer, `top`, and the source of the Grafana dashboards. They speak only the API."""
