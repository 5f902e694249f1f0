# One host: a coordinator on SQLite, its workers and the dashboard. Add compose.gpu.yaml for GPUs.
name: moorage

x-image: &image
  image: moorage:0.3.0
  pull_policy: never
  security_opt: ["no-new-privileges:true"]
  cap_drop: [ALL]

services:
  coordinator:
    <<: *image
    pull_policy: build
    build:
      context: ../..
      dockerfile: deploy/container/Dockerfile
    command: [coordinator]
    environment:
      MOORAGE_LISTEN: tcp://0.0.0.0:7411
      MOORAGE_ADVERTISE: ${ADVERTISE:-tcp://127.0.0.1:7411}
      MOORAGE_TRANSFER_PORT: "7412"
    ports: ["${BIND:-127.0.0.1}:7411:7411", "${BIND:-127.0.0.1}:7412:7412"]
    volumes: ["state:/var/lib/moorage"]
    healthcheck:
      test: [CMD, moorage, health, --ready]
      interval: 10s
    stop_grace_period: 60s
    restart: unless-stopped

  # Makes the keys of the next two, once. Each has a volume of its own.
  keys:
    <<: *image
    entrypoint: [sh, -ec]
    command:
      - |
        test -s /keys/worker/key || moorage keys create compose-workers --role worker --out /keys/worker/key
        test -s /keys/web/key || moorage keys create compose-web --role auditor --out /keys/web/key
    volumes: ["state:/var/lib/moorage", "worker-key:/keys/worker", "web-key:/keys/web"]
    healthcheck: {disable: true}
    depends_on:
      coordinator: {condition: service_healthy}

  worker:
    <<: *image
    command: [worker]
    # Workers are named after it, so it must outlast the container and be unique in the cluster.
    hostname: ${WORKER_HOST:-compose}
    # Root, so that jobs can be a user who cannot read the key. SYS_PTRACE finds their strays.
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID, SETUID, SYS_PTRACE]
    environment:
      MOORAGE_DIR: /var/lib/moorage-worker
      MOORAGE_KEY: /keys/worker/key
      MOORAGE_CONNECT: tcp://coordinator:7411
      MOORAGE_RUN_AS: moorage-job
    volumes: ["worker-key:/keys/worker:ro", "job-home:/home/moorage-job"]
    shm_size: 8gb
    # Twice the `grace` setting, two minutes for the last checkpoints, and a margin.
    stop_grace_period: 160s
    restart: unless-stopped
    depends_on:
      keys: {condition: service_completed_successfully}

  web:
    <<: *image
    command: [web, --host, 0.0.0.0]
    environment:
      MOORAGE_CONFIG: /etc/moorage/web.toml
      MOORAGE_KEY: /keys/web/key
      MOORAGE_CONNECT: tcp://coordinator:7411
      METRICS_TOKEN: ${METRICS_TOKEN:?make one with openssl rand -hex 24}
    # It has no TLS.
    ports: ["127.0.0.1:8470:8470"]
    volumes: ["web-key:/keys/web:ro"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8470/readyz')"]
    restart: unless-stopped
    depends_on:
      keys: {condition: service_completed_successfully}

volumes:
  state:
  worker-key:
  web-key:
  job-home:
