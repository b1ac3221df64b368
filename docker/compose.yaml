# A fleet on one host: three replicas behind HAProxy, a builder, PostgreSQL and an S3 store. See docs/deployment.md.
name: adframe

x-fleet: &fleet
  ADFRAME_DATABASE_URL: postgresql://adframe:${POSTGRES_PASSWORD:?set it to letters and digits}@postgres/adframe
  ADFRAME_STORE_URL: s3://adframe
  ADFRAME_ADMIN_TOKEN: ${ADFRAME_ADMIN_TOKEN:?set it to a long random text}
  ADFRAME_CATALOG_TOKEN: ${ADFRAME_CATALOG_TOKEN:-}
  ADFRAME_API_TOKEN: ${ADFRAME_API_TOKEN:?set it to another long random text}
  ADFRAME_REBUILDS__HERE: "false"
  AWS_ENDPOINT_URL: http://store:8333
  AWS_ACCESS_KEY_ID: adframe
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:?set it to a long random text}
  AWS_EC2_METADATA_DISABLED: "true"

x-adframe: &adframe
  image: adframe:cpu
  environment: *fleet
  init: true
  restart: unless-stopped
  stop_grace_period: 40s
  cap_drop: [ALL]
  networks: [fleet]
  depends_on:
    postgres: { condition: service_healthy }
    store: { condition: service_healthy }

services:
  proxy:
    image: haproxy:2.8-alpine
    restart: unless-stopped
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    networks: [fleet]
    depends_on: [replica]

  replica:
    <<: *adframe
    pull_policy: never
    command: [serve, /workspace]
    deploy:
      replicas: 3

  builder:
    <<: *adframe
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
    command: [builder, /workspace]
    # Only the builder reads the sources.
    volumes: ["${DATA:?set it to the folder of your ads and events}:/data:ro"]

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: adframe
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["catalog:/var/lib/postgresql/data"]
    networks: [fleet]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=adframe]
      interval: 2s
      retries: 30

  store:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway, which checks keys, is open to the other containers.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: adframe
      AWS_SECRET_ACCESS_KEY: ${STORE_SECRET}
    volumes: ["store:/data"]
    networks: [fleet]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 30

networks:
  fleet:

volumes:
  catalog:
  store:
