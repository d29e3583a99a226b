# CONFIG=configs/airnet_ppo.yaml docker compose up train
# Every service but `train` has a profile, so a bare `docker compose up` starts one training.

x-build: &build
  context: .
  args: [BASE_IMAGE]

x-service: &service
  image: ${COMPOSE_PROJECT_NAME:-harness}-tensorflow
  build: {<<: *build, target: tensorflow}
  user: ${HOST_UID:-1000}:${HOST_GID:-1000}
  init: true
  cap_drop: [ALL]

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

x-gpu: &gpu
  environment:
    - HARNESS_GPU=required
    - CONFIG
    # With no value, it stays unset. An empty one would hide every card.
    - CUDA_VISIBLE_DEVICES
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  train:
    <<: [*training, *gpu]

  train-torch:
    <<: [*training, *gpu]
    profiles: [torch]
    image: ${COMPOSE_PROJECT_NAME:-harness}-torch
    build: {<<: *build, target: torch}

  train-cpu:
    <<: *training
    profiles: [cpu]
    environment: [HARNESS_GPU=none, CONFIG]

  tensorboard:
    <<: *service
    profiles: [tensorboard]
    command: [tensorboard, --logdir, runs, --host, 0.0.0.0, --load_fast, "false"]
    ports: ["127.0.0.1:${TENSORBOARD_PORT:-6006}:6006"]
    volumes: [./runs:/workspace/runs:ro]
