# Every GPU, on the same volumes: docker compose -f docker-compose.yml -f deploy/gpu.yml up --build
services:
  server:
    build:
      args:
        EXTRAS: s3,${EMBEDSHARD_CUDA:-cuda13}  # cuda12 for a driver of CUDA 12
    # The probe fails if the container has no GPU, so the server never falls back to the CPU.
    # A data folder keeps its number of shards, so convert it first, or some GPUs would get none.
    entrypoint:
      - sh
      - -ec
      - |
        if [ "$$1" = serve ]; then gpus=$$(python -m embedshard_server.gpu_probe); fi
        if [ "$$*" = serve ] && [ -e "$$EMBEDSHARD_DATA_DIR/cluster.json" ]; then
          embedshard reshard --shards "$${EMBEDSHARD_SHARDS:-$$gpus}"
        fi
        exec embedshard "$$@"
      - embedshard  # the script's name; the command follows
    command: [serve]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
