#!/usr/bin/env bash
# With no arguments, or only options, train $CONFIG or resume $RESUME. Otherwise run a harness
# command or a program.
# `harness train` proves the GPU with a real kernel before it starts Ray, and exits 3 if it cannot.
set -euo pipefail

# Compiled GPU kernels outlive the container in a volume. Each user id needs a folder of its own.
cache=/var/cache/harness/$(id -u)
if [[ -w /var/cache/harness ]] && mkdir -p "$cache"/{cuda,triton,inductor,torch}; then
  : "${CUDA_CACHE_PATH:=$cache/cuda}" "${CUDA_CACHE_MAXSIZE:=4294967296}"
  : "${TRITON_CACHE_DIR:=$cache/triton}" "${TORCHINDUCTOR_CACHE_DIR:=$cache/inductor}"
  : "${PYTORCH_KERNEL_CACHE_PATH:=$cache/torch}"
  export CUDA_CACHE_PATH CUDA_CACHE_MAXSIZE
  export TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR PYTORCH_KERNEL_CACHE_PATH
fi

# The ids are those that the container sees: under rootless Docker, the host's user is 0 here.
# shellcheck disable=SC2016 # The user's shell expands these.
explain_unwritable_runs() {
  local owner group
  read -r owner group < <(stat -c '%u %g' runs)
  echo "The container runs as user $(id -u), who cannot write to runs/, which belongs to user $owner."
  echo "  Fix: in the checkout on the host, run"
  if [[ $owner -eq $(id -u) ]]; then
    echo "    chmod u+rwx runs"
    echo "  and check that it is not mounted read-only."
  elif [[ $owner -eq $(</proc/sys/kernel/overflowuid) ]]; then
    echo "    chmod a+rwx runs"
    echo "  as Docker maps the folder's owner to no user of the container."
  elif [[ $owner -eq 0 ]] && grep -qE '^\s*0\s+0\s' /proc/self/uid_map; then
    echo '    sudo chown -R "$(id -u):$(id -g)" runs'
    printf '%s\n' '    printf "\nHOST_UID=%s\nHOST_GID=%s\n" "$(id -u)" "$(id -g)" >> .env'
  else
    printf '%s\n' "    printf '\\nHOST_UID=$owner\\nHOST_GID=$group\\n' >> .env"
  fi
}

if [[ $# -eq 0 || ($1 == -* && $1 != --help && $1 != --version) ]]; then
  if [[ -n ${RESUME:-} ]]; then
    set -- resume "$RESUME" "$@"
  else
    set -- train ${CONFIG:+"$CONFIG"} "$@"
  fi
fi

if [[ $1 =~ ^(train|resume|gpu-check)$ && -e runs && ! -w runs ]]; then
  explain_unwritable_runs >&2
  exit 2
fi

# A command wins over a program of its name, such as Ray's `serve` or Node.js.
commands=" init train check resume doctor ls diff report watch evaluate tournament export serve"
commands+=" import schema node "
if [[ $1 != -* && $commands != *" $1 "* ]] && type -P "$1" >/dev/null; then
  exec "$@"
fi
exec harness "$@"
