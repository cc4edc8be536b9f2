# tenant-purge and a RabbitMQ of its own, on one host. The databases and buckets are the application's.
name: tenant-purge

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-process: &process
  <<: *confined
  image: tenant-purge
  # This image is not published, so a pull could only find someone else's image of the same name.
  pull_policy: never
  init: true
  read_only: true
  env_file: .env
  # Only the worker needs the broker. The API gets no AMQP_URL, so that it can start while RabbitMQ is down.
  environment:
    AMQP_URL: ""
  volumes:
    - type: bind
      source: ./purge.toml
      target: /etc/tenant-purge/purge.toml
      read_only: true
      bind: { create_host_path: false }
    - state:/var/lib/tenant-purge

x-server: &server
  <<: *process
  restart: unless-stopped
  # On SIGTERM, running batches get 20 seconds to commit.
  stop_grace_period: 30s
  healthcheck:
    # The image has no HTTP client, so bash makes the request.
    test:
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/9464 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && grep -q '^ready' <&3
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  migrate:
    <<: *process
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [migrate]

  worker:
    <<: *server
    command: [serve, "--roles=watcher,participant,verifier,failure"]
    environment:
      AMQP_URL: amqp://tenant-purge:${RABBITMQ_PASSWORD:?set it in .env}@rabbitmq/%2f
    ports: ["127.0.0.1:9464:9464"]
    networks: [default, broker]
    depends_on:
      migrate: { condition: service_completed_successfully }
      rabbitmq: { condition: service_healthy }

  api:
    <<: *server
    command: [serve, --roles=api]
    ports: ["127.0.0.1:8780:8780", "127.0.0.1:9465:9464"]
    depends_on:
      migrate: { condition: service_completed_successfully }

  rabbitmq:
    <<: *confined
    image: rabbitmq:4.2
    # RabbitMQ stores its data under its host name, so that name must not change.
    hostname: rabbitmq
    # If it started as root, it would need capabilities to switch to this user.
    user: rabbitmq
    restart: unless-stopped
    environment:
      RABBITMQ_DEFAULT_USER: tenant-purge
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?set it in .env}
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    networks: [broker]
    healthcheck:
      test: [CMD, rabbitmq-diagnostics, --quiet, check_port_listener, "5672"]
      interval: 15s
      timeout: 10s
      start_period: 60s

networks:
  broker: { internal: true }

volumes:
  state:
  rabbitmq:
