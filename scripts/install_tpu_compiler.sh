#!/usr/bin/env bash
# Installs the TPU compiler that `comap plan` needs. It goes beside the packages and not among them, or every
# JAX program here would load it and look for chips.
set -euo pipefail
root="$(dirname "$0")/.."
python="$root/.venv/bin/python"
[ -x "$python" ] || "$root/scripts/install.sh"

wanted="$("$python" -c '
import importlib.metadata
print(next(r for r in importlib.metadata.requires("jax") if r.startswith("libtpu")).partition(";")[0])')"
folder="$root/.venv/tpu-compiler"
if [ "$(cat "$folder/requirement" 2>/dev/null)" = "$wanted" ]; then exit 0; fi
"$python" -m pip install --quiet --no-deps --upgrade --target "$folder" "$wanted"
echo "$wanted" >"$folder/requirement"
