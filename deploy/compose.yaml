# One gateway, on port 8000:            docker compose up
# Replicas behind nginx, on port 8080:  docker compose --profile replicas up nginx
name: toolway

x-toolway: &toolway
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 70s  # More than server.drain_timeout.

services:
  gateway:
    <<: *toolway
    environment:
      TOOLWAY_KEY: ${TOOLWAY_KEY:?set it to the key that clients will send}
    ports: ["127.0.0.1:8000:8000"]
    # The folder is mounted, not the file, so that an editor's save is seen. `state` holds the vault and its key.
    volumes: ["./single:/etc/toolway:ro", "cache:/cache", "state:/state"]

  nginx:
    profiles: [replicas]
    image: nginx:1.28-alpine
    entrypoint: [nginx, -e, stderr, -g, "daemon off;"]
    user: nginx
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 70s
    ports: ["127.0.0.1:8080:8080"]
    tmpfs: [/tmp]
    volumes: ["./replicas/nginx.conf:/etc/nginx/nginx.conf:ro"]
    depends_on:
      replica: {condition: service_healthy}

  replica:
    <<: *toolway
    profiles: [replicas]
    deploy: {replicas: 2}
    stop_grace_period: 15m10s  # More than this config's server.drain_timeout.
    # Compose would demand the last three of every profile, so the gateway is left to say that one is unset.
    environment:
      TOOLWAY_KEY: ${TOOLWAY_KEY:?set it to the key that clients will send}
      HOST_KEY: ${HOST_KEY:-}
      REDIS_PASSWORD: ${REDIS_PASSWORD:-}
      TOOLWAY_ENCRYPTION_KEY: ${TOOLWAY_ENCRYPTION_KEY:-}  # Needed once anyone signs in.
    volumes: ["./replicas:/etc/toolway:ro"]
    depends_on: [host, valkey]

  host:
    <<: *toolway
    profiles: [replicas]
    environment:
      TOOLWAY_CONFIG: /etc/toolway/host.yaml
      HOST_KEY: ${HOST_KEY:-}
    volumes: ["./replicas:/etc/toolway:ro", "host-cache:/cache", "host-state:/state"]

  valkey:
    profiles: [replicas]
    image: valkey/valkey:9-alpine
    command:
      - valkey-server
      - --requirepass
      - ${REDIS_PASSWORD:-}
      - --appendonly  # Sign-ins and remembered confirmations are kept here.
      - "yes"
      - --client-output-buffer-limit  # A forwarded result can be as large as max_message_bytes.
      - pubsub 256mb 0 0
    restart: unless-stopped
    volumes: ["valkey:/data"]

volumes:
  cache:
  state:
  host-cache:
  host-state:
  valkey:
