# Berth with its own Postgres, NATS and Jaeger, and two nodes with pretend GPUs.
# docs/deploy.md describes the variables.
#
#   docker-compose up -d
#   docker-compose exec -T gateway cat /secrets/admin/token | berth login http://127.0.0.1:7420

x-checks: &checks
  interval: 3s
  timeout: 6s
  retries: 5
  start_period: 60s

x-environment: &environment
  BERTH_DATABASE_URL: postgres://berth@postgres/berth
  BERTH_DATABASE_PASSWORD_FILE: /secrets/servers/postgres
  BERTH_NATS_URL: nats://berth@nats:4222
  BERTH_NATS_PASSWORD_FILE: /secrets/servers/nats
  BERTH_MONITOR_LISTEN: 0.0.0.0:7421
  BERTH_LOG: ${BERTH_LOG:-}
  BERTH_LOG_FORMAT: ${BERTH_LOG_FORMAT:-}
  BERTH_POLICY: ${BERTH_POLICY:-}
  BERTH_BATCH_SIZE: ${BERTH_BATCH_SIZE:-}
  BERTH_HOLD_PERCENT: ${BERTH_HOLD_PERCENT:-}
  BERTH_HISTORY: ${BERTH_HISTORY:-}
  BERTH_CALLS_PER_SECOND: ${BERTH_CALLS_PER_SECOND:-}
  BERTH_ENFORCE_RULES: ${BERTH_ENFORCE_RULES:-}
  BERTH_TRACE_URL: http://127.0.0.1:${JAEGER_PORT:-16686}/trace/
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

x-locked-down: &locked-down
  image: ${BERTH_IMAGE:-berth:local}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Nothing waits for Jaeger: without it, only traces are lost.
x-service: &service
  <<: *locked-down
  restart: unless-stopped
  environment: *environment
  volumes:
    - server-secrets:/secrets/servers:ro
  depends_on:
    postgres: {condition: service_healthy}
    nats: {condition: service_healthy}
  healthcheck:
    <<: *checks
    test: [CMD, berth, health]

# It starts as root, so that each token's pods can run under a uid of their own. Its own token, and
# the gateway's authority, are in a volume that no other agent has.
x-agent: &agent
  <<: *service
  entrypoint: [sh, -c, "set -a && . /secrets/node/agent && exec berth serve agent"]
  init: true
  user: root
  cap_add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
  tmpfs: [/tmp, /var/lib]
  environment:
    BERTH_FAKE_GPUS: ${BERTH_FAKE_GPUS:-4xA100}
    BERTH_MONITOR_LISTEN: 127.0.0.1:7421
    BERTH_LOG: ${BERTH_LOG:-}
    BERTH_LOG_FORMAT: ${BERTH_LOG_FORMAT:-}
  depends_on:
    join: {condition: service_completed_successfully}

services:
  # Builds Berth's image for all the others, makes the passwords on the first start, and exits.
  secrets:
    <<: *locked-down
    build:
      context: .
      args:
        RUST_IMAGE: ${RUST_IMAGE:-rust:1.95-slim-bookworm}
        BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm-slim}
    entrypoint: [make-secrets]
    network_mode: none
    volumes:
      - server-secrets:/secrets/servers
      - admin-token:/secrets/admin

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
    restart: unless-stopped
    # A service keeps up to eleven connections. Parallel workers need more of /dev/shm than there is.
    command: >-
      postgres -c max_connections=400 -c shared_buffers=256MB -c work_mem=32MB
      -c max_wal_size=2GB -c max_parallel_workers_per_gather=0
    environment:
      POSTGRES_USER: berth
      POSTGRES_PASSWORD_FILE: /secrets/servers/postgres
    volumes:
      - data:/var/lib/postgresql/data
      - server-secrets:/secrets/servers:ro
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      # By TCP, which the server that sets up a new database does not listen on.
      test: [CMD, pg_isready, --quiet, --host=127.0.0.1, --username=berth]

  nats:
    image: ${NATS_IMAGE:-nats:2.11-alpine}
    restart: unless-stopped
    command: [nats-server, --config, /secrets/servers/nats.conf]
    volumes:
      - server-secrets:/secrets/servers:ro
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:8222/healthz"]

  jaeger:
    image: ${JAEGER_IMAGE:-jaegertracing/jaeger:2.15.0}
    restart: unless-stopped
    ports:
      - 127.0.0.1:${JAEGER_PORT:-16686}:16686
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:16686/"]

  gateway:
    <<: *service
    # Docker publishes a port from the container's network, so the plain one cannot be on its loopback.
    command: >-
      serve gateway --listen=0.0.0.0:7420 --allow-plain-http=true --tls-listen=0.0.0.0:7443
      --gateway-dir=/secrets/gateway --admin-token-file=/secrets/admin/token
    ports:
      - 127.0.0.1:${GATEWAY_PORT:-7420}:7420
    volumes:
      - server-secrets:/secrets/servers:ro
      - admin-token:/secrets/admin:ro
      - gateway:/secrets/gateway

  # Makes each agent's token on the first start, and exits.
  join:
    <<: *locked-down
    entrypoint: [join-agents, agent-1, agent-2]
    network_mode: service:gateway
    volumes:
      - admin-token:/secrets/admin:ro
      - agent-1:/secrets/agent-1
      - agent-2:/secrets/agent-2
    depends_on:
      gateway: {condition: service_healthy}

  pod-assignment:
    <<: *service
    command: [serve, pod-assignment]

  queue-binding:
    <<: *service
    command: [serve, queue-binding]
    # One leads, and the other stands by.
    scale: 2

  device-registry:
    <<: *service
    command: [serve, device-registry]

  allocator:
    <<: *service
    command: [serve, allocator]

  agent-1:
    <<: *agent
    hostname: agent-1
    volumes:
      - agent-1:/secrets/node:ro

  agent-2:
    <<: *agent
    hostname: agent-2
    volumes:
      - agent-2:/secrets/node:ro

volumes:
  data:
  server-secrets:
  admin-token:
  gateway:
  agent-1:
  agent-2:
