# The queued resource called $name.

queued() { perform gcloud compute tpus queued-resources "$1" "$name" --zone="$zone" --project="$project" "${@:2}"; }

# Sets $state (ABSENT if there is no such slice), $initiator, $present_type and $nodes.
# Fails if Google gave no answer, which says nothing about the slice.
look() {
  local answer errors=$stage/$name.errors
  local fields='state.state,state.stateInitiator,tpu.nodeSpec[0].node.acceleratorType,tpu.nodeSpec[].nodeId'
  if [[ $dry_run ]]; then
    imagine_slice
  elif answer=$(queued describe --format="value[separator='|'](${fields})" 2>"$errors"); then
    IFS='|' read -r state initiator present_type answer <<<"$answer"
    IFS=';' read -r -a nodes <<<"$answer"
  elif grep -q NOT_FOUND "$errors"; then
    state=ABSENT initiator=''
  else
    cat "$errors" >&2
    return 1
  fi
}

# A dry run pretends that a slice is granted as soon as it is asked for.
imagine_slice() {
  local index
  state=ACTIVE nodes=("$name")
  if [[ $topology && ! $requested ]]; then state=ABSENT; fi
  for ((index = 0; slices > 1 && index < slices; index++)); do nodes[index]=$name-$index; done
}

# A laptop that is offline for a while must not be mistaken for a slice that failed.
look_patiently() { until look; do pause; done; }

require_slice() {
  look || refuse "gcloud cannot look up $name. Its message is above."
  [[ $state != ABSENT ]] || refuse "There is no slice called $name in $zone of $project."
}

require_active() {
  require_slice
  [[ $state == ACTIVE ]] || refuse "$name is $state, and has no workers until it is ACTIVE."
}

request_slice() {
  local shape=(--node-id="$name")
  ((slices == 1)) || shape=(--node-count="$slices" --node-prefix="$name")
  queued create --accelerator-type="$accelerator" --runtime-version="$runtime" "${shape[@]}" \
    ${capacity:+"$capacity"} --quiet "${more[@]}" && requested=yes
}

# Waits until the slice is ACTIVE, SUSPENDED, FAILED or ABSENT.
await_slice() {
  local announced=
  while look_patiently; do
    [[ $state == "$announced" ]] || say "The slice is $state."
    announced=$state
    case $state in ACTIVE | SUSPENDED | FAILED | ABSENT) return ;; esac
    pause
  done
}

# Google refuses to delete a slice in some passing states, such as PROVISIONING, so this keeps trying.
delete_slice() {
  local tries
  for ((tries = 0; tries < 30; tries++)); do
    if { look && [[ $state == ABSENT ]]; } || queued delete --force --quiet; then
      say "The slice is gone."
      return
    fi
    pause
  done
  fail "Could not delete $name, which MAY STILL BE BILLED. Use \`launch/tpu.sh delete $name\`."
}
