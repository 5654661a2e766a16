ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY . .
RUN CARGO_PROFILE_RELEASE_STRIP=symbols cargo install --locked --path crates/cli --root /out && rm -rf target

FROM ${BASE_IMAGE}
COPY --from=build /out/bin/berth /usr/local/bin/
COPY deploy/compose/make-secrets deploy/compose/join-agents /usr/local/bin/
# Last of the copies: it may change nothing, and the classic builder fails on a COPY after such a one.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
# A new volume takes its owner from these.
RUN install -d -o 65532 -g 65532 /secrets/servers /secrets/admin /secrets/gateway /secrets/agent-1 /secrets/agent-2
USER 65532:65532
ENTRYPOINT ["berth"]
