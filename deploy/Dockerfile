# From the repository's top: docker build --file deploy/Dockerfile --tag tenant-purge .

# Both stages are of one Debian release, since the binary links to its C library.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --locked --release && cp target/release/tenant-purge /usr/local/bin/

FROM debian:bookworm-slim
# The user has a name because each decision is recorded with it. A new volume takes the folder's owner.
RUN groupadd --gid 10001 tenant-purge \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/tenant-purge --shell /usr/sbin/nologin tenant-purge \
    && install --directory --owner 10001 --group 10001 /var/lib/tenant-purge
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/local/bin/tenant-purge /usr/local/bin/

# The defaults are on loopback, which nothing outside the container reaches.
ENV TENANT_PURGE_LISTEN=0.0.0.0:8780 TENANT_PURGE_METRICS=0.0.0.0:9464
EXPOSE 8780 9464
# Commands find a purge.toml that is mounted here, with no --config.
WORKDIR /etc/tenant-purge
USER 10001:10001
ENTRYPOINT ["tenant-purge"]
CMD ["serve"]
