#!/usr/bin/env bash
# Trains on Cloud TPU. docs/tpu.md is the manual, and launcher/ is the program. This only finds it a Python.
launch="$(cd "$(dirname "$0")" && pwd)"
for python in "$launch/../.venv/bin/python" python python3.{11..19}; do
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    PYTHONPATH=$launch${PYTHONPATH:+:$PYTHONPATH} exec "$python" -BPu -m launcher "$@"
  fi
done
echo "tpu.sh: error: The launcher needs Python 3.11 or newer on PATH." >&2
exit 2
