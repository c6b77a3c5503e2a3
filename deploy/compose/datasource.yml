apiVersion: 1
datasources:
  - name: Stallwatch
    uid: stallwatch
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    jsonData:
      timeInterval: 15s # the scrape interval
