#!/usr/bin/env bash
# Trains on Cloud TPU. docs/launch.md is the manual.
# These scripts keep to macOS's bash 3.2, where `set -u` would trip over every empty array.
set -eo pipefail
launch="$(cd "$(dirname "$0")" && pwd)"
source "$launch/lib/console.sh"
source "$launch/lib/options.sh"
source "$launch/lib/gin.sh"
source "$launch/lib/stage.sh"
source "$launch/lib/slice.sh"
source "$launch/lib/workers.sh"
source "$launch/lib/supervisor.sh"
source "$launch/lib/lanes.sh"
source "$launch/lib/detach.sh"
source "$launch/lib/gke.sh"

usage() {
  cat <<'END'
Usage: launch/tpu.sh VERB NAME [OPTION]... [-- MORE]

  train      SLICE RUN SUPERVISOR  queue, set up, check, train through preemptions, delete the slice
  sweep      SLICE RUN SUPERVISOR  the same for every --each CONFIG and --seed N, on --max-slices N (2)
  gke        SLICE RUN             build --image REGISTRY/IMAGE, and submit it to --cluster CLUSTER
  create     SLICE                 queue for a slice, and wait for it
  setup      RUN                   bring code, packages, weights and data to every worker
  selfcheck  RUN                   set up, then try the kernel, weights, bucket and a restore
  run        RUN                   set up, then start training without a supervisor
  status                           the state of the slice, and of every worker
  logs       [--worker W] [--follow]
  ssh        [--worker W] [-- COMMAND]    W is N, SLICE:N or all (0)
  stop                             have every worker save and leave
  delete                           give the slice back

SLICE       --topology v5e-16 [--slices N] [--spot | --reserved] [-- more flags for gcloud or xpk]
RUN         --workdir gs://BUCKET/RUN [--config NAME|FILE]... [--set BINDING]... [--seed N]
            [--init-from WORKDIR[:ROUND]] [--pip REQUIREMENT|FOLDER]... [--env VARIABLE]...
SUPERVISOR  [--detach] [--retries N] [--no-selfcheck]
Every verb  [--zone ZONE] [--project PROJECT] [--dry-run]
END
}

# Stages a run, and sets it up on a slice that exists and is idle.
prepare() {
  require_active
  poll_workers || fail "Cannot reach every worker of $name."
  [[ -z $(running_workdir) ]] || refuse "$name is busy with $(running_workdir). Use \`launch/tpu.sh stop $name\` first."
  stage_runs
  set_up_workers 0 || fail "Set-up failed on $name."
}

verb_train() {
  plan_lanes
  stage_runs
  if [[ $detach ]]; then detach_supervisor; else oversee; fi
}

verb_sweep() { verb_train; }

verb_gke() {
  stage_runs
  submit_workload
}

verb_create() {
  look || refuse "gcloud cannot look up $name. Its message is above."
  [[ $state == ABSENT ]] || refuse "$name exists already, and is $state. Delete it, or choose another name."
  request_slice || refuse "Google refused the request for $name. Its reason is above."
  await_slice
  [[ $state == ACTIVE ]] || fail "$name is $state. Delete it, and try again."
}

verb_setup() { prepare; }

verb_selfcheck() {
  prepare
  run_job selfcheck
  [[ $outcome == finished ]] || tell_workers stop || true
  [[ $outcome != refused ]] || refuse "The self-check refused its settings. Its message is above."
  [[ $outcome == finished ]] || fail "The self-check did not pass: $outcome."
  say "The self-check passed."
}

verb_run() {
  prepare
  tell_workers start train || fail "Training did not start on every worker of $name."
  say "Started. Follow it with \`launch/tpu.sh logs $name --follow\`. The slice is billed until you delete it."
}

verb_status() {
  require_slice
  echo "$name: $state"
  [[ $state != ACTIVE ]] || ask_workers status
}

verb_logs() {
  require_active
  on_chosen_workers "$(worker_command logs ${follow:+--follow=name --retry})"
}

verb_ssh() {
  require_active
  on_chosen_workers "${more[*]}"
}

verb_stop() {
  require_active
  ask_workers stop stopped
}

verb_delete() { delete_slice; }

for word in "${@:-"--help"}"; do
  case $word in
    --) break ;;
    -h | --help) usage && exit ;;
  esac
done
parse_options "$@"
open_stage
"verb_$verb"
