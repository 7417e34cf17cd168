# A cluster on one host. docs/deployment.md has the two lines that config/broker.yaml needs.
x-node: &node
  build: .
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    PGPASSWORD: ${POSTGRES_PASSWORD:?Choose a password for PostgreSQL}
    OPENAI_API_KEY:
    ANTHROPIC_API_KEY:
    GEMINI_API_KEY:
  volumes:
    - ./config:/srv/broker/config:ro
    - ./policies:/srv/broker/policies:ro
    - workspaces:/srv/broker/data
  depends_on:
    postgres: {condition: service_healthy}
    temporal: {condition: service_healthy}

services:
  api:
    <<: *node
    command: [serve, --host, 0.0.0.0, --no-work]
    ports: ["127.0.0.1:8080:8080"]

  worker:
    <<: *node
    command: [worker, --port, "8080"]
    deploy: {replicas: 2}

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: broker
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password for PostgreSQL}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, broker], interval: 2s, retries: 30}

  # Temporal's development server, in memory. Unfinished tasks get new workflows after it restarts.
  temporal:
    image: temporalio/temporal
    restart: unless-stopped
    command: [server, start-dev, --headless, --ip, 0.0.0.0, --dynamic-config-value, matching.enableFairness=true]
    healthcheck: {test: [CMD, temporal, workflow, count], interval: 5s, retries: 30}

volumes:
  postgres:
  workspaces:
