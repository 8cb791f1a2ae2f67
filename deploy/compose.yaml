# docker compose --file deploy/compose.yaml up --build
name: pipit

services:
  pipit:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
        EXTRAS:  # passed on if it is set
    environment:
      PIPIT_MODELS: ${PIPIT_MODELS:-}
      PIPIT_API_KEY: ${PIPIT_API_KEY:-}
      PIPIT_PUBLIC_METRICS: "true"  # for Prometheus
      HF_TOKEN:  # passed on if it is set
      PIPIT_NO_AUTH: "true"  # only because the ports below are on loopback; a key still applies
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    volumes: [models:/models]
    stop_grace_period: 30s  # longer than --grace-seconds
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who reaches it may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pipit.json
      # Nothing calls home.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  models:
  prometheus:
