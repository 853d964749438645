# Tokenlane with its store in PostgreSQL. See docs/docker.md.
services:
  tokenlane:
    build: .
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      - --set=executor.weights=${WEIGHTS:-int8}
      - --set=store.url=postgresql://tokenlane@database/tokenlane
    environment:
      TOKENLANE_API_KEY: ${TOKENLANE_API_KEY:?set it to the key that clients will send}
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a new password}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000
    volumes:
      - models:/models
    depends_on:
      database: {condition: service_healthy}
    init: true
    restart: unless-stopped
    stop_grace_period: 35s # more than `server.drain_seconds`

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: tokenlane
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a new password}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that first makes the database listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tokenlane]
      interval: 5s
      retries: 12
    restart: unless-stopped

volumes:
  models:
  database:
