# From the repository's root:
#   docker build -f deploy/container/Dockerfile -t moorage:0.3.0 .
#   docker build -f deploy/container/Dockerfile -t moorage:0.3.0-cuda12 --build-arg EXTRAS=cuda12,text .
# CUDA's libraries come as wheels, and the driver from the host, so no CUDA base image is needed.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=postgres,text,web
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY protocol protocol
COPY runtime runtime
COPY workers workers
RUN python3 -m venv /opt/moorage \
    && /opt/moorage/bin/pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
# tini reaps the orphans that jobs leave. A new volume takes the owner of the folder that it covers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/moorage moorage \
    && useradd --uid 10002 --user-group --create-home moorage-job \
    && install -d -m 700 -o moorage -g moorage /var/lib/moorage /keys/worker /keys/web \
    && install -d -m 700 /var/lib/moorage-worker
COPY --from=build /opt/moorage /opt/moorage
COPY deploy/web.toml /etc/moorage/web.toml
ENV PATH=/opt/moorage/bin:${PATH} \
    MOORAGE_DIR=/var/lib/moorage/state \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
EXPOSE 7411 7412 8470
HEALTHCHECK --interval=15s --timeout=10s --start-period=10m CMD ["moorage", "health"]
ENTRYPOINT ["tini", "--", "moorage"]
CMD ["coordinator", "--listen", "tcp://0.0.0.0:7411"]
