#!/usr/bin/env bash
# What `tpu.sh --detach` runs on the supervisor's VM, inside a copy of the stage.
# shellcheck disable=SC2034,SC2154  # The options come from the file that detach.sh saved.
set -eo pipefail
launch="$(cd "$(dirname "$0")" && pwd)"
stage=$launch/../..
source "$launch/lib/console.sh"
source "$launch/lib/slice.sh"
source "$launch/lib/workers.sh"
source "$launch/lib/supervisor.sh"
source "$launch/lib/lanes.sh"
source "$launch/lib/detach.sh"
# shellcheck source=/dev/null
source "$stage/supervisor"

leave() {
  gcloud storage cp "$stage/supervisor.log" "$workdir/.launch/supervisor-$owner.log" --project="$project" || true
  compute instances delete "$vm"
}

trap leave EXIT
oversee
