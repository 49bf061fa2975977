#!/usr/bin/env bash
# Run this on a TPU VM with one host, from a checkout. It installs the TPU build of JAX, and trains in the
# background, so that the run outlives your SSH connection. Arguments go to `comap train`.
set -euo pipefail
root="$(dirname "$0")/.."

"$root/scripts/install.sh"
"$root/.venv/bin/pip" install --quiet --requirement "$root/requirements-tpu.txt"

# Without this, JAX would quietly fall back to the CPU if it could not reach the chips.
export JAX_PLATFORMS=tpu,cpu
nohup "$root/.venv/bin/comap" train "$@" >>train.log 2>&1 </dev/null &
echo "Training as process $!. Follow it with: tail -f $PWD/train.log"
