# Two images, `operator` and `sidecar`: each is one static binary and the public root certificates.
# `docker buildx bake` builds both; see docs/install.md.

FROM docker.io/library/rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
# The whole workspace, so that dependencies have the features that they are tested with.
RUN RUSTC_WORKSPACE_WRAPPER="$PWD/.cargo/static-rustc.sh" \
    cargo build --release --locked --workspace --bin queueside-operator --bin queueside-sidecar \
    && install -D -t /out target/release/queueside-operator target/release/queueside-sidecar

FROM scratch AS operator
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/queueside-operator /
USER 65532:65532
ENTRYPOINT ["/queueside-operator"]

FROM scratch AS sidecar
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/queueside-sidecar /
USER 65532:65532
ENTRYPOINT ["/queueside-sidecar"]
