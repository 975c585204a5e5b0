# TRIGGERD_TOKEN=$(openssl rand -hex 16) docker compose up
name: triggerd
services:
  triggerd:
    image: triggerd:0.1.0
    build: {context: ../.., dockerfile: deploy/image/Dockerfile}
    command: [serve, --config, /etc/triggerd/triggerd.yaml]
    environment:
      TRIGGERD_TOKEN: ${TRIGGERD_TOKEN:?set it to a secret of 16 characters or more}
    # Only this machine can reach them, since there is no TLS.
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7421:7421"]
    volumes:
      - data:/data
      - ./config:/etc/triggerd:ro
    healthcheck:
      test: [CMD, triggerd, trigger, throttle]
      interval: 10s
      start_period: 10m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 512m
    # drain_timeout, and 20 s to close.
    stop_grace_period: 45s
    restart: unless-stopped
volumes:
  data:
