apiVersion: 1
providers:
  - name: stallwatch
    folder: Stallwatch
    type: file
    allowUiUpdates: false
    options:
      path: /var/lib/grafana/dashboards/stallwatch
