apiVersion: 1

providers:
  - name: ccld
    folder: ccld
    type: file
    options:
      path: /var/lib/grafana/dashboards/ccld
