#!/usr/bin/env bash
# Sets up .venv and runs `comap train`. With no arguments, that is the quickstart.
set -euo pipefail
root="$(dirname "$0")/.."
"$root/scripts/install.sh"
exec "$root/.venv/bin/comap" train "$@"
