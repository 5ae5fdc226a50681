# convserve on :8000, Prometheus on :9090 and Grafana on :3000, all on this machine's loopback.
name: convserve

services:
  convserve:
    image: convserve:0.2.0
    pull_policy: build
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    command: serve ${MODELS:-}
    environment:
      CONVSERVE_DEVICE: cuda
      CONVSERVE_L2_PINNING: ${CONVSERVE_L2_PINNING:-auto}
      CONVSERVE_PLANNER: ${CONVSERVE_PLANNER:-heuristic}
      CONVSERVE_PRECISION: ${CONVSERVE_PRECISION:-auto}
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - store:/var/lib/convserve
      - ${MODEL_FOLDER:-./models}:/models:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # --drain-timeout, and the time to flush the answers and release the GPU.
    stop_grace_period: 40s
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./targets.yml:/etc/prometheus/targets.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/convserve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasources.yml:/etc/grafana/provisioning/datasources/convserve.yml:ro
      - ../grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/convserve.yml:ro
      - ../grafana/convserve.json:/etc/grafana/dashboards/convserve.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  store:
  prometheus:
  grafana:
