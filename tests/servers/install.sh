# shellcheck shell=bash
# Puts PostgreSQL, RabbitMQ and an S3 server on PATH. They are unpacked into a cache folder, not
# installed, so that this needs no root and starts no system service.

if [ "$(id -u)" = 0 ]; then
  # PostgreSQL will not run as root, and the user it runs as cannot enter root's home.
  cache=/var/cache/tenant-purge
else
  cache=${XDG_CACHE_HOME:-$HOME/.cache}/tenant-purge
fi

install_servers() {
  if [ -z "${SERVERS:-}" ]; then
    if command -v micromamba >/dev/null; then SERVERS=conda; else SERVERS=debian; fi
  fi
  export SERVERS
  case $SERVERS in
    conda) use_conda ;;
    debian) use_debian ;;
    *) echo "SERVERS must be conda or debian, not '$SERVERS'" >&2 && exit 2 ;;
  esac
}

# Usage: install_once NAME INSTALLER
# Runs the function INSTALLER on the folder $cache/NAME, unless an earlier run has finished there. So when an
# installer's packages change, NAME must change too.
install_once() {
  local folder=$cache/$1
  [ -e "$folder.ready" ] && return
  echo "Installing into $folder" >&2
  rm -rf "$folder"
  (umask 022 && mkdir -p "$cache" && "$2" "$folder")
  touch "$folder.ready"
}

fetch_conda() {
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
    postgresql rabbitmq-server minio-server curl moto joserfc flask flask-cors >&2
}

use_conda() {
  install_once conda fetch_conda
  export PATH="$cache/conda/lib/rabbitmq/sbin:$cache/conda/bin:$PATH"
  python=$cache/conda/bin/python
}

# Unpacks the Debian packages that the other arguments name into $1, with any dependencies that are not installed.
unpack_debian() {
  if ! command -v apt-get >/dev/null; then
    echo "This needs ${*:2}. Without apt-get, install micromamba, PgBouncer, and Chromium with its driver." >&2
    exit 2
  fi
  mkdir -p "$1"/apt/{lists,archives}/partial
  local package apt=(apt-get -qq -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
    -o "Dir::State::Lists=$1/apt/lists" -o "Dir::Cache=$1/apt")
  "${apt[@]}" update >&2
  "${apt[@]}" install --reinstall --yes --download-only --no-install-recommends "${@:2}" >&2
  for package in "$1"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$1"; done
  rm -rf "$1/apt"
}

fetch_browser() {
  unpack_debian "$1" chromium chromium-common chromium-driver fonts-dejavu-core
  local program libraries
  libraries=$1/usr/lib/$(uname -m)-linux-gnu
  mkdir "$1/bin"
  echo "<fontconfig><dir>$1/usr/share/fonts</dir><dir>/usr/share/fonts</dir></fontconfig>" >"$1/fonts.conf"
  for program in usr/lib/chromium/chromium usr/bin/chromedriver; do
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" FONTCONFIG_FILE="%s" exec "%s" "$@"\n' \
      "$libraries:$libraries/pulseaudio:$1/lib/${libraries##*/}" "$1/fonts.conf" "$1/$program" >"$1/bin/${program##*/}"
    chmod +x "$1/bin/${program##*/}"
  done
}

# Puts Chromium and its driver on PATH, for the console's test.
install_browser() {
  command -v chromium >/dev/null && command -v chromedriver >/dev/null && return
  install_once browser fetch_browser
  export PATH="$cache/browser/bin:$PATH"
}

fetch_pgbouncer() {
  unpack_debian "$1" pgbouncer
  mkdir "$1/bin"
  printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$1/usr/lib/$(uname -m)-linux-gnu" \
    "$1/usr/sbin/pgbouncer" >"$1/bin/pgbouncer"
  chmod +x "$1/bin/pgbouncer"
}

# conda-forge has no PgBouncer, so Debian's is used whatever SERVERS says.
install_pgbouncer() {
  command -v pgbouncer >/dev/null && return
  install_once pgbouncer fetch_pgbouncer
  export PATH="$cache/pgbouncer/bin:$PATH"
}

fetch_drivers() {
  [ "$SERVERS" = conda ] || export PYTHONPATH=$cache/debian/usr/lib/python3/dist-packages
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --no-warn-conflicts --target "$1" \
    --requirement "${top:?}/tests/chaos/requirements.txt" >&2
}

# Runs a script of tests/chaos with the Python that came with the servers, after installing the script's requirements.
drive() {
  local name
  name=drivers-$("$python" --version | cat - "$top/tests/chaos/requirements.txt" | cksum | cut -d ' ' -f 1)
  install_once "$name" fetch_drivers
  PYTHONPATH=$cache/$name "$python" -B -u "$@"
}

fetch_outdated() {
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
    postgresql=14 rabbitmq-server=3.9 >&2
}

# Installs the newest PostgreSQL and RabbitMQ releases that tenant-purge refuses as too old. Debian no longer has them.
install_outdated() {
  command -v micromamba >/dev/null || { echo "This needs micromamba." >&2 && exit 2; }
  install_once outdated fetch_outdated
  export OUTDATED_PATH=$cache/outdated/lib/rabbitmq/sbin:$cache/outdated/bin
}

fetch_debian() {
  unpack_debian "$1" postgresql rabbitmq-server python3-pip curl
  # Debian's `erl` script has Erlang's installation path hard-coded, so point it at the unpacked copy.
  [ ! -e "$1/usr/lib/erlang/bin/erl" ] || sed -i "s|=/usr/lib/erlang|=$1/usr/lib/erlang|" "$1/usr/lib/erlang/bin/erl"
  enter_debian "$1"
  PYTHONPATH=$1/usr/lib/python3/dist-packages "$python" -m pip install --quiet \
    --target "$1/moto" 'moto[s3,cognitoidp]>=5.1,<6' flask flask-cors >&2
}

# Makes the packages that are unpacked in $1 usable. Dependencies that were already installed were not unpacked, so
# each search path falls back to the system's own folders.
enter_debian() {
  local root folders=()
  for root in "$1" ""; do
    folders+=("$root"/usr/lib/postgresql/*/bin "$root"/usr/lib/rabbitmq/lib/*/sbin "$root/usr/lib/erlang/bin")
  done
  PATH="$(IFS=: && echo "${folders[*]}"):$PATH:$1/usr/bin"
  LD_LIBRARY_PATH="$1/usr/lib/$(uname -m)-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
  export LD_LIBRARY_PATH ERL_LIBS=$1/usr/lib/erlang/lib
  python=$(PATH=/usr/bin:$1/usr/bin command -v python3)
}

use_debian() {
  install_once debian fetch_debian
  enter_debian "$cache/debian"
}

# Replaces this shell with moto, which stands in for AWS, on port $1.
exec_moto() {
  [ "$SERVERS" = conda ] || export PYTHONPATH=$cache/debian/moto
  exec "$python" -m moto.server --host 127.0.0.1 --port "$@"
}

# Replaces this shell with an S3 server on port $1 that keeps its data in $2. If $3 names a folder of
# certificates, the server uses TLS.
exec_s3() {
  [ "$SERVERS" = conda ] || exec_moto "$1" ${3:+--ssl-cert "$3/public.crt" --ssl-key "$3/private.key"}
  MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY MINIO_BROWSER=off \
    MINIO_UPDATE=off exec minio server --quiet --address "127.0.0.1:$1" --certs-dir "${3:-$2.certs}" "$2"
}
