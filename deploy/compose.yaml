# A router, two replicas, and Valkey as their shared tier. See docs/guides/deployment.md.
name: warmturn

x-warmturn: &warmturn
  build: ..
  restart: unless-stopped
  stop_grace_period: 90s
  environment:
    WARMTURN_API_KEY: ${WARMTURN_API_KEY:?set a key for clients}
    WARMTURN_ADMIN_KEY: ${WARMTURN_ADMIN_KEY:?set a key for operators}
    WARMTURN_METRICS_KEY: ${WARMTURN_METRICS_KEY:?set a key for Prometheus}

services:
  router:
    <<: *warmturn
    command: [route, "--replica=dns+http://replica:8000"]
    ports: ["127.0.0.1:8000:8000"]
    depends_on: [replica]

  replica:
    <<: *warmturn
    command:
      - serve
      - ${WARMTURN_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      # By default, each replica would take all of the cores and half of the free memory.
      - --threads=2
      - --device-cache=1GiB
      - --remote-cache=redis://valkey:6379
    deploy:
      replicas: 2
    volumes: ["models:/data"]
    depends_on: [valkey]

  valkey:
    image: valkey/valkey:8
    command: [valkey-server, --maxmemory, 2gb, --maxmemory-policy, allkeys-lru, --save, ""]
    restart: unless-stopped

volumes:
  models:
