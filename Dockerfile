# Warmset's three images:
#
#   docker build --target operator      --tag REGISTRY/warmset-operator:TAG .
#   docker build --target device-plugin --tag REGISTRY/warmset-device-plugin:TAG .
#   docker build --target worker        --tag REGISTRY/warmset-worker:TAG .
#
# `cargo xtask up` replaces the stages `binaries` and `system` with folders, and so pulls nothing.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked \
      --package warmset-operator --package warmset-device-plugin --package warmset-worker

FROM scratch AS binaries
COPY --from=build /source/target/release/warmset-operator \
                  /source/target/release/warmset-device-plugin \
                  /source/target/release/warmset-worker /

FROM debian:bookworm-slim AS system
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/

# Not `FROM system`: an image that starts from a folder has no architecture.
FROM scratch AS base
COPY --from=system / /

FROM base AS operator
COPY --from=binaries --chmod=755 /warmset-operator /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/warmset-operator"]

# It runs as root, which alone can reach kubelet's socket.
FROM base AS device-plugin
COPY --from=binaries --chmod=755 /warmset-device-plugin /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/warmset-device-plugin"]

FROM base AS worker
COPY --from=binaries --chmod=755 /warmset-worker /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/warmset-worker"]
