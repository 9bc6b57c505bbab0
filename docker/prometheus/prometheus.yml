global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: neurofed-coordinator
    static_configs:
      - targets: ["coordinator:9464"]
  # The dashboards need only the coordinator. A real site scrapes its own node, if it wants to.
  - job_name: neurofed-node
    static_configs:
      - targets: ["north:9465", "south:9465", "west:9465"]
