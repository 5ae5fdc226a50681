# Prometheus rereads this file when it changes.
- targets: ["127.0.0.1:8000"]
