# Adds NATS and two more detectors to compose.yaml. docs/compose.md has the commands.

x-on-the-bus: &on-the-bus
  depends_on:
    secrets: {condition: service_completed_successfully}
    nats: {condition: service_started}
  environment:
    STALLWATCH_BUS: nats://detector:${NATS_DETECTOR_PASSWORD:?set it to the output of openssl rand -hex 32}@nats:4222
    # Without one, the detectors share the SQLite file on their volume.
    STALLWATCH_DATABASE: ${STALLWATCH_DATABASE:-}

x-further-detector: &further-detector
  <<: *on-the-bus
  extends: {file: compose.yaml, service: detector}
  ports: !reset []

services:
  nats:
    image: nats:2.10-alpine
    restart: unless-stopped
    user: "10001:10001"
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    tmpfs: [/tmp]
    entrypoint: [nats-server, --config=/etc/nats/nats.conf, --store_dir=/tmp]
    ports: ["${DETECTOR_ADDRESS:-127.0.0.1}:4222:4222"]
    ulimits: {nofile: 65536} # each node has a connection
    environment:
      NATS_DETECTOR_PASSWORD: '"${NATS_DETECTOR_PASSWORD}"'
      NATS_EXPORTER_PASSWORD: '"${NATS_EXPORTER_PASSWORD:?set it to the output of openssl rand -hex 32}"'
    volumes:
      - ./nats.conf:/etc/nats/nats.conf:ro

  detector: *on-the-bus
  detector-2: *further-detector
  detector-3: *further-detector

  prometheus:
    volumes:
      - ./compose/further-detectors.yml:/etc/stallwatch-bus/detectors.yml:ro
