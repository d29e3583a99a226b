#!/usr/bin/env bash
# The build steps that both of the Dockerfile's targets share, one for each layer.
set -euo pipefail
cd /opt/harness

install() {
  UV_SYSTEM_CERTS=1 /opt/venv/bin/uv pip install --python /opt/venv --no-cache "$@"
}

case $1 in
python)
  apt-get update
  DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
    ca-certificates python3 python3-venv
  rm -rf /var/lib/apt/lists/*
  python3 -m venv /opt/venv
  /opt/venv/bin/pip install --no-cache-dir 'uv==0.13.*'
  # The container runs under the host user's id, which is not known yet.
  mkdir -p /home/harness /workspace/runs
  chmod 1777 /home/harness /workspace/runs
  ;;
locks)
  sort -u locks/*.txt >lock.txt
  install --compile-bytecode --no-deps --requirements lock.txt
  ;;
link-cuda)
  # TensorFlow's own search path misses NVRTC and nvJitLink, and it then falls back to the CPU.
  nvidia=$(echo /opt/venv/lib/python3*/site-packages/nvidia)
  printf '%s\n' "$nvidia"/*/lib >/etc/ld.so.conf.d/000-harness-cuda.conf
  ldconfig
  ln -s "$nvidia"/cuda_nvcc/bin/ptxas /opt/venv/bin/
  ;;
extras)
  if grep -qvE '^\s*(#|$)' extra.txt; then
    install --compile-bytecode --requirements extra.txt --constraints lock.txt
  fi
  ;;
harness)
  install --no-deps ./source
  /opt/venv/bin/python -m compileall -q /opt/venv/lib/python3*/site-packages/harness
  # The checkout may be private to its owner, or come from a file system with no modes.
  chmod -R a+rX /opt/harness
  chmod a+x source/docker/entrypoint.sh
  ;;
esac
