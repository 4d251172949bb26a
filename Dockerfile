FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
# The public roots, for webhooks and amqps://.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/throughline /usr/local/bin/
RUN install -d -o 10001 -g 10001 /data
USER 10001:10001
ENV HOST=0.0.0.0 DATA_DIR=/data
VOLUME /data
EXPOSE 3000
# A restore or a migration may take hours. The start period ends at the first check that passes.
HEALTHCHECK --interval=10s --timeout=5s --start-period=24h CMD ["throughline", "health"]
ENTRYPOINT ["throughline"]
