apiVersion: 1
providers:
  - name: Pipit
    type: file
    options:
      path: /etc/grafana/dashboards
