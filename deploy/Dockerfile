# Build from the repository's root: docker build --file deploy/Dockerfile --tag tenant-purge .

# Both stages use the same Debian release, because the binary links to that release's C library.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --locked --release && cp target/release/tenant-purge /usr/local/bin/

FROM debian:bookworm-slim
# The user needs a name, because each decision is recorded under it. The user owns the state folder, because a new
# volume inherits the owner of its mount point.
RUN groupadd --gid 10001 tenant-purge \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/tenant-purge --shell /usr/sbin/nologin tenant-purge \
    && install --directory --owner 10001 --group 10001 /var/lib/tenant-purge
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/local/bin/tenant-purge /usr/local/bin/

# By default the servers listen on loopback, which nothing outside the container can reach.
ENV TENANT_PURGE_LISTEN=0.0.0.0:8780 TENANT_PURGE_METRICS=0.0.0.0:9464
EXPOSE 8780 9464
# Mount purge.toml here, and commands find it without --config.
WORKDIR /etc/tenant-purge
USER 10001:10001
ENTRYPOINT ["tenant-purge"]
CMD ["serve"]
