# shellcheck shell=bash
# Adds what a production setup usually has to the test servers: TLS with a private CA, and PgBouncer.

# Creates $1.key and $1.crt for the common name $2. Other arguments are passed to `openssl req`.
certify() {
  local output
  output=$(openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -keyout "$CERTIFICATES/$1.key" -out "$CERTIFICATES/$1.crt" -subj "/CN=$2" "${@:3}" 2>&1) ||
    { echo "$output" >&2 && exit 2; }
}

make_certificates() {
  local name
  mkdir "$CERTIFICATES"
  for name in ca other-ca; do certify $name "tenant-purge test $name" -addext basicConstraints=critical,CA:TRUE; done
  certify public localhost -CA "$CERTIFICATES/ca.crt" -CAkey "$CERTIFICATES/ca.key" \
    -addext subjectAltName=DNS:localhost
  # MinIO requires the names public.crt and private.key.
  mv "$CERTIFICATES/public.key" "$CERTIFICATES/private.key"
  [ "$(id -u)" != 0 ] || chown -R nobody "$CERTIFICATES"
}

run_secure_s3() {
  exec_s3 "$S3_TLS_PORT" "${scratch:?}/secure-s3" "$CERTIFICATES"
}

run_pgbouncer() {
  local as=() folder=${scratch:?}/pgbouncer
  mkdir "$folder"
  echo "\"postgres\" \"$SERVER_PASSWORD\"" >"$folder/users"
  cat >"$folder/pgbouncer.ini" <<INI
[databases]
* = host=127.0.0.1 port=${postgres_port:?} auth_user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $PGBOUNCER_PORT
unix_socket_dir =
auth_type = scram-sha-256
auth_file = $folder/users
pool_mode = transaction
server_reset_query_always = 1
server_idle_timeout = 5
server_login_retry = 1
INI
  # PgBouncer 1.21 and later can track prepared statements. Turn that off, so that the tests cover the harder case.
  if pgbouncer --version | awk -F '[ .]' 'NR == 1 { exit !($2 > 1 || $3 >= 21) }'; then
    echo 'max_prepared_statements = 0' >>"$folder/pgbouncer.ini"
  fi
  [ "$(id -u)" != 0 ] || { chown -R nobody "$folder" && as=(--user nobody); }
  exec pgbouncer "${as[@]}" "$folder/pgbouncer.ini"
}

# Starts the usual servers with TLS as well as plain connections, a second S3 server that uses TLS, and PgBouncer.
start_production_servers() {
  local name
  prepare_servers
  for name in AMQP_TLS_PORT S3_TLS_PORT PGBOUNCER_PORT; do take_port $name; done
  # PostgreSQL serves TLS and plain connections on one port, and clients would prefer TLS. PGSSLMODE makes plain the
  # default, and `sslmode` in a URL overrides it.
  export AMQP_TLS_PORT S3_TLS_PORT PGBOUNCER_PORT CERTIFICATES=$scratch/certificates PGSSLMODE=disable
  make_certificates
  local certificate=$CERTIFICATES/public.crt key=$CERTIFICATES/private.key
  postgres_options+=(-c ssl=on -c "ssl_cert_file=$certificate" -c "ssl_key_file=$key")
  rabbitmq_settings+=("listeners.ssl.1 = 127.0.0.1:$AMQP_TLS_PORT" "ssl_options.certfile = $certificate"
    "ssl_options.keyfile = $key" "ssl_options.cacertfile = $CERTIFICATES/ca.crt" "ssl_options.verify = verify_none")
  launch secure-s3 run_secure_s3
  launch pgbouncer run_pgbouncer
  start_prepared_servers
  await secure-s3 list_buckets "https://localhost:$S3_TLS_PORT" --cacert "$CERTIFICATES/ca.crt"
  await pgbouncer psql "$DATABASE_URL?port=$PGBOUNCER_PORT" -c 'SELECT 1'
}
