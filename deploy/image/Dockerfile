# From the repository's root: docker build --file deploy/image/Dockerfile --tag triggerd:0.1.0 .
FROM rust:1.100-bookworm AS build
# For example `kafka`.
ARG FEATURES=""
WORKDIR /src
COPY . .
RUN cargo build --release --locked --features "$FEATURES" \
    && deploy/image/assemble target/release/triggerd /rootfs \
    && mkdir /data

FROM scratch
COPY --from=build /rootfs /
# A new volume takes this directory's owner.
COPY --from=build --chown=65532:65532 /data /data
USER 65532:65532
ENV PATH=/usr/local/bin TRIGGERD_DATA_DIR=/data
VOLUME /data
ENTRYPOINT ["triggerd"]
CMD ["serve"]
