# Leave this out if Grafana has your Prometheus already. The dashboards take any.
apiVersion: 1

datasources:
  - name: ccld
    uid: ccld-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s
