# The servers and workers of a nightly schedule, on one machine. See docs/containers.md.
#   infra/up WORKSPACE
name: nudgeflow

x-no-telemetry: &no-telemetry
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"

x-store-access: &store-access
  AWS_ACCESS_KEY_ID: ${STORE_ACCESS_KEY:?run infra/write-env}
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET_KEY:?run infra/write-env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://store:8333

x-client-access: &client-access
  <<: [*no-telemetry, *store-access]
  HF_TOKEN:
  MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD: "true" # large files go straight to the store, in parts
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: admin
  MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?run infra/write-env}
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?run infra/write-env}

x-check: &check
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 3m

x-nudgeflow: &nudgeflow
  image: ${CPU_IMAGE:-nudgeflow:cpu}
  pull_policy: never # anyone could publish an image under this name
  restart: unless-stopped

x-worker: &worker
  <<: *nudgeflow
  environment:
    <<: *client-access
    NUDGEFLOW_IMAGE: ${CPU_IMAGE:-nudgeflow:cpu}
  env_file: &own-variables [{path: workers.env, required: false}] # such as a judge's key
  volumes: [cache:/home/nudgeflow/.cache]
  depends_on:
    prefect: {condition: service_healthy}
    mlflow: {condition: service_healthy}
  healthcheck:
    <<: *check
    test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/health')"]

x-in-workspace: &in-workspace
  user: ${WORKSPACE_OWNER:?run infra/write-env}
  env_file: *own-variables
  volumes:
    - {type: bind, source: "${WORKSPACE:?run infra/write-env}", target: /workspace}
  environment:
    <<: *client-access
    CRON: ${CRON:-0 2 * * *}
    NUDGEFLOW_WEBHOOK_URL:
    POOL_SETTINGS: >-
      --set=executor.kind=pool --set=executor.pool.storage=s3://nudgeflow/stages
      ${CPU_POOL:+--set=executor.pool.cpu=$CPU_POOL} ${GPU_POOL:+--set=executor.pool.gpu=$GPU_POOL}
      ${MODEL_NAME:+--set=tracking.model_name=$MODEL_NAME}

services:
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:18.1}
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run infra/write-env}
      MLFLOW_DATABASE_PASSWORD: ${MLFLOW_DATABASE_PASSWORD:?run infra/write-env}
      PREFECT_DATABASE_PASSWORD: ${PREFECT_DATABASE_PASSWORD:?run infra/write-env}
    volumes:
      - postgres:/var/lib/postgresql
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    networks: [database]
    healthcheck:
      <<: *check
      test: [CMD, pg_isready, --host=127.0.0.1] # by TCP, which is off until the databases are made

  store:
    image: ${STORE_IMAGE:-chrislusf/seaweedfs:4.18}
    restart: unless-stopped
    # Only the S3 gateway checks keys, so the other parts listen on the container's own loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *store-access
    volumes: [store:/data]
    ports: ["127.0.0.1:${STORE_PORT:-8333}:8333"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  bucket:
    <<: *nudgeflow
    restart: "no"
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('nudgeflow', exist_ok=True)"]
    environment: *store-access
    depends_on:
      store: {condition: service_healthy}

  prefect:
    <<: *nudgeflow
    command: [prefect, server, start, --host=0.0.0.0]
    environment:
      <<: *no-telemetry
      PGPASSWORD: ${PREFECT_DATABASE_PASSWORD}
      PREFECT_HOME: /workspace
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD}
      # Leases in memory would be lost in a restart, and their slots would stay taken.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect@postgres/prefect
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/prefect-ui # it copies its UI, and may not write to its package
    volumes: [prefect:/workspace]
    networks: [default, database]
    ports: ["127.0.0.1:${PREFECT_PORT:-4200}:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:4200/api/ready')"]

  mlflow:
    <<: *nudgeflow
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --host=0.0.0.0
      - --workers=2
      - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
      - --artifacts-destination=s3://nudgeflow/mlflow
    environment:
      <<: [*no-telemetry, *store-access]
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD}
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow-auth.ini
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SESSION_KEY:?run infra/write-env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      PGPASSWORD: ${MLFLOW_DATABASE_PASSWORD}
    volumes: [./mlflow-auth.ini:/etc/mlflow-auth.ini:ro]
    networks: [default, database]
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:5000/health')"]

  deploy:
    <<: [*in-workspace, *nudgeflow]
    restart: "no"
    command: [sh, -c, 'exec nudgeflow deploy --cron "$$CRON" $$POOL_SETTINGS']
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}

  scheduler:
    <<: [*in-workspace, *worker]
    command: [prefect, worker, start, "--pool=${MODEL_NAME:-nudgeflow}-schedule", --type=process, --with-healthcheck]
    depends_on:
      deploy: {condition: service_completed_successfully}

  cpu-worker:
    <<: *worker
    command: [prefect, worker, start, "--pool=${CPU_POOL:-nudgeflow-cpu}", --type=process, --with-healthcheck]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: ${GPU_IMAGE:-nudgeflow:gpu}
    command: &train
      [prefect, worker, start, "--pool=${GPU_POOL:-nudgeflow-gpu}", --type=process, --limit=1, --with-healthcheck]
    environment:
      <<: *client-access
      NUDGEFLOW_GPUS: "1" # so that a stage fails if it finds none
      NUDGEFLOW_IMAGE: ${GPU_IMAGE:-nudgeflow:gpu}
    shm_size: 8g
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # Serves the GPU pool on a machine that has none.
  no-gpu-worker:
    <<: *worker
    profiles: [no-gpu]
    command: *train
    shm_size: 2g

  # Start it once there is a champion. It refuses to run without a key.
  server:
    <<: [*in-workspace, *nudgeflow]
    profiles: [serve]
    command:
      - sh
      - -c
      - exec nudgeflow serve --host=0.0.0.0 --port=8000 $$SERVE_OPTIONS
    environment:
      <<: *client-access
      NUDGEFLOW_API_KEY:
      SERVE_OPTIONS: ${SERVE_OPTIONS:-} ${MODEL_NAME:+--set=tracking.model_name=$MODEL_NAME}
    ports: ["127.0.0.1:${SERVE_PORT:-8000}:8000"]
    stop_grace_period: 30s
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/ready')"]

  # What infra/backup and infra/restore reach the volumes through.
  archive:
    <<: *nudgeflow
    profiles: [archive]
    restart: "no"
    user: "0:0"
    network_mode: none
    working_dir: /volumes
    volumes: [postgres:/volumes/postgres, prefect:/volumes/prefect, store:/volumes/store]

networks:
  database: {internal: true}

volumes:
  cache:
  postgres:
  prefect:
  store:
