# List every node: each reports only its own work.
scrape_configs:
  - job_name: broker
    authorization:
      credentials_file: broker.key  # of a principal that may `read metrics`
    static_configs:
      - targets: ["127.0.0.1:8080"]

rule_files: [alerts.yml]
