global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # ConvserveNotReady knows the servers by this name.
  - job_name: convserve
    file_sd_configs:
      - files: [targets.yml]
