# For development: the credentials are public, and every port is bound to loopback.
name: stepstore

x-stepstore: &stepstore
  build: .
  environment: &environment
    STEPSTORE_DATABASE_URL: postgresql://stepstore:stepstore@postgres/stepstore
    STEPSTORE_S3_URL: s3://stepstore
    AWS_ENDPOINT_URL_S3: http://s3:8333
    AWS_ACCESS_KEY_ID: stepstore
    AWS_SECRET_ACCESS_KEY: stepstore-secret
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    TEMPORAL_ADDRESS: temporal:7233
  depends_on:
    migrate: { condition: service_completed_successfully }
    bucket: { condition: service_completed_successfully }
    temporal: { condition: service_healthy }

services:
  postgres:
    image: pgvector/pgvector:pg18
    environment:
      POSTGRES_USER: stepstore
      POSTGRES_PASSWORD: stepstore
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, stepstore]
      interval: 2s
      retries: 30

  temporal:
    image: temporalio/temporal:1.7.0
    # Without the two settings, a workflow's tasks come 50 ms apart.
    command: >-
      server start-dev --ip 0.0.0.0 --db-filename /home/temporal/temporal.db
      --dynamic-config-value history.transferProcessorMaxPollRPS=5000
      --dynamic-config-value history.timerProcessorMaxPollRPS=5000
    ports: ["127.0.0.1:7233:7233", "127.0.0.1:8233:8233"]
    volumes: ["temporal:/home/temporal"]
    healthcheck:
      test: [CMD, temporal, operator, namespace, describe, -n, default]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -s3 -ip.bind=0.0.0.0 -master.telemetry=false
    environment:
      AWS_ACCESS_KEY_ID: stepstore
      AWS_SECRET_ACCESS_KEY: stepstore-secret
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    <<: *stepstore
    command:
      - python
      - -c
      - |
        import boto3, botocore.config
        s3 = boto3.client("s3", config=botocore.config.Config(retries={"max_attempts": 10}))
        if not s3.list_buckets()["Buckets"]:
            s3.create_bucket(Bucket="stepstore")
    depends_on:
      s3: { condition: service_started }

  migrate:
    <<: *stepstore
    command: stepstore migrate
    depends_on:
      postgres: { condition: service_healthy }

  demo-worker:
    <<: *stepstore
    command: python -m stepstore.workers.demo_worker
    restart: unless-stopped

  # STEPSTORE_APP is the folder of a langgraph.json. Unless that has an `auth`, callers send the token.
  api:
    <<: *stepstore
    command: stepstore api /app --host 0.0.0.0
    environment:
      <<: *environment
      STEPSTORE_TOKEN: ${STEPSTORE_TOKEN:-stepstore}
    ports: ["127.0.0.1:2024:2024"]
    volumes: ["${STEPSTORE_APP:-./examples/echo}:/app:ro"]
    stop_grace_period: 30s
    restart: unless-stopped

  maintenance:
    <<: *stepstore
    command: stepstore worker
    restart: unless-stopped

  schedule:
    <<: *stepstore
    command: stepstore schedule

volumes:
  postgres:
  temporal:
  s3:
