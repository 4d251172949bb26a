# Throughline on MongoDB and RabbitMQ:  API_KEY=... docker compose up --wait
# Only Throughline's port is published. The services are reachable on this project's network alone.
services:
  throughline:
    build: .
    image: throughline
    environment:
      API_KEY: ${API_KEY:?set API_KEY to at least 16 URL-safe characters}
      BACKEND: services
      MONGO_URI: mongodb://mongo:27017/?replicaSet=rs0
      AMQP_URL: amqp://guest:guest@rabbitmq:5672
    ports:
      - "${PORT:-3000}:3000"
    depends_on:
      mongo: { condition: service_healthy }
      rabbitmq: { condition: service_healthy }
    restart: unless-stopped

  mongo:
    # MongoDB 8 does not start on Linux 6.19 to 7.0.13: there, set MONGO_VERSION=7.0 before the first start.
    image: mongo:${MONGO_VERSION:-8.0}
    # Retention does not trim the oplog, which by default takes up to 5% of the disk.
    command: [mongod, --replSet, rs0, --oplogSize, "1024", --bind_ip_all, --quiet]
    # The first check that gets through initiates the replica set.
    healthcheck:
      test:
        - CMD
        - mongosh
        - --quiet
        - --eval
        - |
          if (!db.hello().setName) rs.initiate({ _id: "rs0", members: [{ _id: 0, host: "mongo:27017" }] });
          quit(db.hello().isWritablePrimary ? 0 : 1);
      interval: 5s
      start_period: 60s
    volumes:
      - mongo:/data/db
    restart: unless-stopped

  rabbitmq:
    image: rabbitmq:4.3-management
    # RabbitMQ keeps its data under its host name, so a new name would mean empty queues.
    hostname: rabbitmq
    # A check by rabbitmq-diagnostics, run as root, can make the Erlang cookie before the server does.
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/5672"]
      interval: 5s
      start_period: 60s
    volumes:
      - rabbitmq:/var/lib/rabbitmq
    restart: unless-stopped

volumes:
  mongo:
  rabbitmq:
