#!/usr/bin/env bash
# With no arguments, or only options, train $CONFIG or resume $RESUME. Otherwise run a harness
# command or a program.
# `harness train` proves the GPU with a real kernel before it starts Ray, and exits 3 if it cannot.
set -euo pipefail

if [[ $# -eq 0 || ($1 == -* && $1 != --help && $1 != --version) ]]; then
  if [[ -n ${RESUME:-} ]]; then
    set -- resume "$RESUME" "$@"
  else
    set -- train ${CONFIG:+"$CONFIG"} "$@"
  fi
fi

if [[ ($1 == train || $1 == resume) && ! -w runs ]]; then
  cat >&2 <<MESSAGE
The container runs as user $(id -u), who cannot write to runs/, which belongs to user $(stat -c %u runs).
  Fix: in the checkout, run
    printf 'HOST_UID=%s\nHOST_GID=%s\n' "\$(id -u)" "\$(id -g)" >> .env
MESSAGE
  exit 2
fi

# A command wins over a program of its name, such as Ray's `serve` or Node.js.
commands=" train check resume doctor report evaluate export serve import schema node "
if [[ $1 != -* && $commands != *" $1 "* ]] && type -P "$1" >/dev/null; then
  exec "$@"
fi
exec harness "$@"
