# Shares the staged runs among slices. A lane is one slice that takes its runs in turn, so a sweep queues once
# for each slice and can never hold more than its cap. `train` is a single lane with a single run.

lane_count() {
  local runs=$(((${#variants[@]} ? ${#variants[@]} : 1) * (${#seeds[@]} ? ${#seeds[@]} : 1)))
  local cap=$((max_slices / slices))
  if [[ $verb == sweep ]]; then echo $((runs < cap ? runs : cap)); else echo 1; fi
}

lane_name() { if [[ $verb == sweep ]]; then echo "$name-$1"; else echo "$name"; fi; }

plan_lanes() {
  local lane
  lanes=$(lane_count)
  for ((lane = 0; lane < lanes; lane++)); do check_lane "$(lane_name "$lane")"; done
}

# A supervisor takes over a slice that has its name, and deletes it in the end. So it must not be someone else's.
check_lane() {
  local name=$1 busy
  look || refuse "gcloud cannot look up $name. Its message is above."
  [[ $state != ABSENT ]] || return 0
  [[ $present_type == "$accelerator" && ${#nodes[@]} == "$slices" ]] ||
    refuse "$name exists as ${#nodes[@]} x $present_type. Delete it, or choose another name."
  [[ $state == ACTIVE ]] || return 0
  poll_workers || fail "Cannot reach every worker of $name. Try again, or delete it."
  busy=$(running_workdir)
  [[ ${busy:-$workdir}/ == "$workdir"/* ]] || refuse "$name is busy with $busy. Stop it, or choose another name."
}

# Returns 0 if every run finished, 2 after a user's mistake, and 1 otherwise.
oversee() {
  local lane child job status=0 children=()
  trap 'kill "${children[@]}" 2>/dev/null; abandon' INT TERM HUP
  for ((lane = 0; lane < lanes; lane++)); do
    drive_lane "$lane" &
    children+=($!)
    [[ ! $dry_run ]] || wait
  done
  for child in "${children[@]}"; do [[ $dry_run ]] || wait "$child" || status=1; done
  [[ ! $dry_run ]] || return 0
  for job in "${!workdirs[@]}"; do
    outcome=$(cat "$stage/outcome-$job" 2>/dev/null) || outcome=unfinished
    printf '%-12s %s\n' "$outcome" "${workdirs[job]}"
    case $outcome in
      finished) ;;
      refused | denied) status=2 ;;
      *) ((status)) || status=1 ;;
    esac
  done
  return "$status"
}

drive_lane() {
  local job held=''
  name=$(lane_name "$1")
  for ((job = $1; job < ${#workdirs[@]}; job += lanes)); do
    say "The run is ${workdirs[job]}."
    supervise "$job"
    echo "$outcome" >"$stage/outcome-$job"
    [[ $outcome == finished ]] || say "Leaving the run: $outcome. Its logs are in ${workdirs[job]}/.launch/."
    case $outcome in
      replaced) return ;;
      unreachable | unallocated) discard_slice ;;
      # Lets the other workers save, and send their logs to the bucket.
      stopped | crashed | refused | interrupted) ask_workers stop || true ;;
    esac
    case $outcome in stopped | deleted | denied) break ;; esac
  done
  delete_slice
}

abandon() {
  say "No longer supervising. Training goes on, and the slices are STILL BILLED."
  say "The same command takes over again, and \`launch/tpu.sh delete $(lane_name 0)\` gives a slice back."
  exit 130
}
