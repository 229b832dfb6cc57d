# This is a complete configuration. To add ccld to your own, copy `rule_files` and `scrape_configs`, and the files that they name.
# Keep the two job names: the rules and the dashboards use them.
global:
  evaluation_interval: 15s

rule_files:
  - ccld-job-rules.yml
  - ccld-health-rules.yml

scrape_configs:
  - job_name: ccld-analyzer
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:7771"] # each analyzer's --http
    # Give the readers' token here. Without one, the analyzer admits only root and the analyzer's own user.
    # authorization: {credentials_file: /etc/prometheus/ccld-reader.token}
    # Add these if the analyzer has --tls-cert. If it has --reader-ca, also add cert_file and key_file to tls_config.
    # scheme: https
    # tls_config: {ca_file: /etc/prometheus/ccld-ca.crt}

  - job_name: ccld-agent
    scrape_interval: 30s
    file_sd_configs:
      - files: [ccld-agents.yml]

# alerting:
#   alertmanagers:
#     - static_configs:
#         - targets: ["127.0.0.1:9093"]
