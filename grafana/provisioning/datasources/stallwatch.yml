# Leave this out if Grafana already has your Prometheus: each dashboard lets you choose a data source.
apiVersion: 1
datasources:
  - name: Stallwatch
    uid: stallwatch
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s # the scrape interval
