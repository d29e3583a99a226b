# CONFIG=configs/airnet_ppo.yaml docker compose up train
# RESUME=runs/NAME docker compose up train
# Every service but `train` has a profile, so a bare `docker compose up` starts one training.

x-build: &build
  context: .
  args: [BASE_IMAGE]

x-service: &service
  build: {<<: *build, target: tensorflow}
  # Never ask a registry for our image, and never run one that is older than the checkout.
  pull_policy: build
  user: ${HOST_UID:-1000}:${HOST_GID:-1000}
  init: true
  cap_drop: [ALL]

# Services that start together keep Compose's own image names, as two builds cannot share a tag.
x-tensorflow: &tensorflow
  image: ${COMPOSE_PROJECT_NAME:-harness}-tensorflow

x-torch: &torch
  image: ${COMPOSE_PROJECT_NAME:-harness}-torch
  build: {<<: *build, target: torch}

x-training: &training
  <<: *service
  # Ray's object store lives here, and Docker's default is 64 MiB.
  shm_size: ${SHM_SIZE:-8gb}
  # Time for the iteration to end and its checkpoint to be written.
  stop_grace_period: 2m
  volumes:
    - ./configs:/workspace/configs:ro
    - ./user:/workspace/user
    - ./runs:/workspace/runs
    - kernels:/var/cache/harness
    # For its .env, which `env_file` would require to exist before Compose 2.24.
    - .:/checkout:ro

# Where an experiment's variables are read, and its secrets kept, as a container's home is lost.
x-state: &state
  HARNESS_ENV_FILE: /checkout/.env
  XDG_STATE_HOME: /var/cache/harness/${HOST_UID:-1000}/state

# With no value, each stays unset unless the host sets it.
x-passed-on: &passed-on
  <<: *state
  CONFIG:
  RESUME:
  HARNESS_TOKEN:
  WANDB_API_KEY:
  WANDB_BASE_URL:
  WANDB_ENTITY:
  WANDB_MODE:
  MLFLOW_TRACKING_URI:
  MLFLOW_TRACKING_USERNAME:
  MLFLOW_TRACKING_PASSWORD:
  MLFLOW_TRACKING_TOKEN:
  MLFLOW_S3_ENDPOINT_URL:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_REGION:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-gpu-variables: &gpu-variables
  HARNESS_GPU: required
  # An empty one would hide every GPU.
  CUDA_VISIBLE_DEVICES:

x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

x-worker: &worker
  <<: *training
  profiles: [cluster]
  command: [node, --join, "head:6379", --cpus, "${WORKER_CPUS:-2}"]
  networks: [cluster]
  # The run ships its code, and only the head writes results. This is for data.
  volumes: [./user:/workspace/user:ro, kernels:/var/cache/harness]

services:
  train:
    <<: [*tensorflow, *training, *gpu]
    environment:
      <<: [*passed-on, *gpu-variables]
      HARNESS_COMMAND: docker compose run --rm train

  train-torch:
    <<: [*torch, *training, *gpu]
    profiles: [torch]
    environment:
      <<: [*passed-on, *gpu-variables]
      HARNESS_COMMAND: docker compose run --rm train-torch

  train-cpu:
    <<: [*tensorflow, *training]
    profiles: [cpu]
    environment:
      <<: *passed-on
      HARNESS_GPU: none
      HARNESS_COMMAND: docker compose run --rm train-cpu

  train-torch-cpu:
    <<: [*torch, *training]
    profiles: [torch-cpu]
    environment:
      <<: *passed-on
      HARNESS_GPU: none
      HARNESS_COMMAND: docker compose run --rm train-torch-cpu

  tensorboard:
    <<: *service
    profiles: [tensorboard]
    command:
      [watch, runs, --tensorboard, --host, 0.0.0.0, --port, "${TENSORBOARD_PORT:-6006}", --new-token]
    ports: ["127.0.0.1:${TENSORBOARD_PORT:-6006}:${TENSORBOARD_PORT:-6006}"]
    environment: [HARNESS_TOKEN]
    volumes: [./runs:/workspace/runs:ro]

  watch:
    <<: *service
    profiles: [watch]
    # Other containers can reach this address, so it needs a token. The log gives the link.
    command: [watch, runs, --host, 0.0.0.0, --port, "${WATCH_PORT:-9800}", --new-token]
    ports: ["127.0.0.1:${WATCH_PORT:-9800}:${WATCH_PORT:-9800}"]
    environment: [HARNESS_TOKEN]
    volumes: [./runs:/workspace/runs:ro]

  head:
    <<: *training
    profiles: [cluster]
    # HARNESS_GPU is for the node alone: a run that is started here must see the workers' GPUs.
    command: [env, HARNESS_GPU=none, harness, node, --host, head, --cpus, "0"]
    networks: [cluster]
    environment:
      <<: *state
      RAY_AUTH_TOKEN:
      HARNESS_COMMAND: docker compose exec head harness

  worker:
    <<: [*worker, *gpu]
    environment: {<<: *gpu-variables, RAY_AUTH_TOKEN: null}

  worker-cpu:
    <<: *worker
    environment: [HARNESS_GPU=none, RAY_AUTH_TOKEN]

networks:
  cluster: {internal: true}

volumes:
  kernels:
