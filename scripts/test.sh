#!/usr/bin/env bash
# Sets up .venv and runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# Most installed modules are never imported, so each is compiled on first use and not on install.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=0 scripts/install.sh test
if [ "$(uname -sm)" != "Linux x86_64" ] || ! scripts/install_tpu_compiler.sh; then
  echo "WARNING: there is no TPU compiler, so the tests that compile for a TPU will be skipped." >&2
fi
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy &
.venv/bin/pytest --numprocesses 2 --dist loadgroup "$@"
wait $!
