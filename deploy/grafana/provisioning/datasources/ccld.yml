# Omit this file if Grafana already has your Prometheus. The dashboards work with any Prometheus data source.
apiVersion: 1

datasources:
  - name: ccld
    uid: ccld-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s
