apiVersion: 1
providers:
  - name: steadygaze
    type: file
    options:
      path: /etc/grafana/dashboards
