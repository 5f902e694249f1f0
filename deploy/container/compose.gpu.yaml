# Gives the workers all of the host's GPUs. It needs the NVIDIA Container Toolkit.
services:
  worker:
    image: moorage:0.3.0-${CUDA:-cuda12}
    pull_policy: build
    build:
      context: ../..
      dockerfile: deploy/container/Dockerfile
      args:
        EXTRAS: ${CUDA:-cuda12},text
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
