# List every node: each counts only its own work.
scrape_configs:
  - job_name: broker
    scrape_interval: 15s  # what Grafana assumes: with a longer one, its rate panels are empty
    authorization:
      credentials_file: broker.key  # of a principal that may `read metrics`
    static_configs:
      - targets: ["127.0.0.1:8080"]

rule_files: [alerts.yml]
