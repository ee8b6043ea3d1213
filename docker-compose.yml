# docker compose up --build --scale worker=3
# The variables and profiles are explained in docs/deployment.md.
name: layerline

x-confined: &confined
  init: true
  restart: unless-stopped
  stop_grace_period: 70s # open answers get 60 s to finish
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *confined
  command: [worker, --coordinator=coordinator:7470, --token-file=/run/layerline/token, --listen=0.0.0.0:7472]
  depends_on:
    coordinator: { condition: service_healthy }
  volumes:
    - worker-cache:/var/cache/layerline
    - join:/run/layerline:ro
  healthcheck:
    test: [CMD, layerline, health, "127.0.0.1:7473"]
    start_period: 3m

services:
  coordinator:
    <<: *confined
    build: { context: ., target: cpu }
    command:
      - coordinator
      - --listen=0.0.0.0:7470
      - --control-port=7471
      - --http=0.0.0.0:8080
      - --no-https # the port is published on loopback only; remove this before you publish it further
      - --write-token=/run/layerline/token
      - --hide-secrets
    environment:
      LAYERLINE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      LAYERLINE_CONTEXT: ${CONTEXT:-}
      LAYERLINE_API_KEY: ${API_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:7470:7470
      - 127.0.0.1:8080:8080
    volumes:
      - coordinator-cache:/var/cache/layerline
      - coordinator-state:/var/lib/layerline
      - join:/run/layerline
      - ${MODELS:-./models}:/models:ro
    healthcheck:
      # Not whether the model is ready: that takes workers, which wait for this check.
      test: [CMD, layerline, health, --alive]

  worker:
    <<: *worker
    build: { context: ., target: cpu }
    environment:
      # Each container would otherwise count the whole host's memory and cores as its own.
      LAYERLINE_MEMORY: ${WORKER_MEMORY:-4GiB}
      LAYERLINE_THREADS: ${WORKER_THREADS:-2}
    deploy:
      replicas: 2

  worker-cuda:
    <<: *worker
    profiles: [cuda]
    build:
      context: .
      target: cuda
      args: { CUDA: "${CUDA:-13}" }
    environment:
      LAYERLINE_BACKEND: cuda
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  worker-vulkan:
    <<: *worker
    profiles: [vulkan]
    build: { context: ., target: vulkan }
    environment:
      LAYERLINE_BACKEND: vulkan
    devices: ["/dev/dri:/dev/dri"]
    group_add: ["${RENDER_GID:-44}"] # the group that owns /dev/dri/renderD128 on the host

volumes:
  coordinator-cache:
  coordinator-state: # the CA's key and the admin key, which workers never see
  worker-cache:
  join: # only the join token
