# shellcheck shell=bash
# Starts the servers on free loopback ports, exports their addresses, and stops them on exit.

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
pids=() postgres_options=() rabbitmq_settings=()
declare postgres_port amqp_port cluster_port epmd_port s3_port moto_port
next_port=$((20000 + RANDOM % 10000))

# Sets the variable named $1 to a free port below the ephemeral range, so that no outgoing connection can take it.
take_port() {
  while grep -qs ":$(printf %04X "$next_port") " /proc/net/tcp /proc/net/tcp6; do
    next_port=$((next_port + 1))
  done
  printf -v "$1" %d $((next_port++))
}

# Runs the function $2 in the background as the server $1.
launch() {
  "$2" >"$scratch/$1.log" 2>&1 </dev/null &
  pids+=($!)
}

# Repeats the command in the other arguments until it succeeds. After two minutes, or if the servers have exited, prints
# the log of the server $1 and exits.
await() {
  local name=$1 deadline=$((SECONDS + 120))
  shift
  until "$@" >/dev/null 2>&1; do
    if [ $SECONDS -gt $deadline ] || ! kill -0 "${pids[@]}" 2>/dev/null; then
      echo "$name did not start:" >&2
      tail -n 30 "$scratch/$name.log" >&2
      exit 2
    fi
    sleep 0.2
  done
}

stop_servers() {
  # PostgreSQL gets SIGQUIT, because on SIGTERM it would wait for its clients to disconnect.
  kill -QUIT "$(head -n 1 "$scratch/postgres/data/postmaster.pid" 2>/dev/null)" 2>/dev/null || true
  kill "${pids[@]}" 2>/dev/null || true
  wait "${pids[@]}" 2>/dev/null || true
  rm -rf "$scratch"
}

run_postgres() {
  exec "$scripts/postgres" "$scratch/postgres" "$postgres_port" "${postgres_options[@]}"
}

run_epmd() {
  exec epmd -address 127.0.0.1 -port "$epmd_port"
}

run_rabbitmq() {
  exec "$scripts/rabbitmq" purge "$scratch/rabbitmq" "$amqp_port" "$cluster_port" "${rabbitmq_settings[@]}"
}

run_s3() {
  exec_s3 "$s3_port" "$scratch/s3"
}

run_moto() {
  exec_moto "$moto_port"
}

list_buckets() {
  curl --silent --fail --noproxy '*' --aws-sigv4 "aws:amz:$AWS_REGION:s3" --user "purge:$SERVER_PASSWORD" \
    --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "${@:2}" "$1/"
}

# Chooses the scratch folder, the ports and the password, and exports the servers' addresses.
prepare_servers() {
  local name
  for name in postgres_port amqp_port cluster_port epmd_port s3_port moto_port; do take_port $name; done
  SERVER_PASSWORD=$(od -An -N12 -tx1 /dev/urandom | tr -d ' ')
  scratch=$(mktemp -d /tmp/tenant-purge.XXXXXX)
  chmod 711 "$scratch"
  trap stop_servers EXIT
  trap 'exit 130' INT TERM

  export SERVER_PASSWORD ERL_EPMD_PORT=$epmd_port ERL_EPMD_ADDRESS=127.0.0.1
  # RabbitMQ's command-line tools also listen on a port, by default on every interface. Keep them on loopback.
  export RABBITMQ_CTL_ERL_ARGS='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}'
  unset AWS_PROFILE AWS_SESSION_TOKEN AWS_ENDPOINT_URL_S3 AWS_IGNORE_CONFIGURED_ENDPOINT_URLS
  export DATABASE_URL=postgres://postgres:$SERVER_PASSWORD@127.0.0.1:$postgres_port/postgres
  export AMQP_URL=amqp://purge:$SERVER_PASSWORD@127.0.0.1:$amqp_port/%2f
  export AWS_ENDPOINT_URL=http://127.0.0.1:$s3_port AWS_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true
  export AWS_ACCESS_KEY_ID=purge AWS_SECRET_ACCESS_KEY=$SERVER_PASSWORD AWS_CONFIG_FILE=/dev/null
  export AWS_ENDPOINT_URL_COGNITO_IDENTITY_PROVIDER=http://127.0.0.1:$moto_port
  export AWS_ENDPOINT_URL_SESV2=http://127.0.0.1:$moto_port
}

# Starts only S3 and epmd, for the scripts of tests/chaos, which start and kill their own PostgreSQL and RabbitMQ.
start_s3_and_epmd() {
  prepare_servers
  launch epmd run_epmd
  launch s3 run_s3
  await epmd epmd -port "$epmd_port" -names
  await s3 list_buckets "$AWS_ENDPOINT_URL"
}

start_servers() {
  prepare_servers
  start_prepared_servers
}

start_prepared_servers() {
  echo "Starting PostgreSQL, RabbitMQ, S3 and moto on loopback" >&2
  launch epmd run_epmd
  launch postgres run_postgres
  launch s3 run_s3
  launch moto run_moto
  launch rabbitmq run_rabbitmq
  await postgres psql "$DATABASE_URL" -c 'SELECT 1'
  await s3 list_buckets "$AWS_ENDPOINT_URL"
  await moto curl --silent --fail --noproxy '*' "$AWS_ENDPOINT_URL_SESV2/moto-api/data.json"
  await rabbitmq grep -q 'Server startup complete' "$scratch/rabbitmq.log"
}
