apiVersion: 1
providers:
  - name: NeuroFed
    type: file
    options:
      path: /dashboards
