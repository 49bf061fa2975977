# Speaks to worker.sh on every host of the slice.

# Not under a home folder: the laptop and a detached supervisor may log in as different users.
WORKER_HOME=/opt/comap
# Without these, ssh can wait for hours on a host that was preempted.
SSH_TIMEOUTS=(-oConnectTimeout=20 -oServerAliveInterval=15)

tpu_vm() { perform gcloud compute tpus tpu-vm "$@" --zone="$zone" --project="$project" --quiet; }

ssh_to() { tpu_vm ssh "$1" --worker="$2" ${3:+"--command=$3"} "${SSH_TIMEOUTS[@]/#/--ssh-flag=}"; }

# Runs `$1 NODE $2...` for all the nodes at once. Fails if any does.
each_node() {
  local node child children=() status=0
  for node in "${nodes[@]}"; do
    "$1" "$node" "${@:2}" </dev/null &
    children+=($!)
  done
  for child in "${children[@]}"; do wait "$child" || status=$?; done
  return "$status"
}

on_chosen_workers() {
  local index=0
  [[ $worker != *:* ]] || index=$((10#${worker%:*}))
  [[ ${nodes[index]} || $dry_run ]] || refuse "$name has no slice $index. It has ${#nodes[@]}, counted from 0."
  case $worker in
    all) each_node ssh_to all "$1" ;;
    *) ssh_to "${nodes[index]:-$name-$index}" "${worker#*:}" "$1" ;;
  esac
}

# Only fixed words ever go into a remote command. What the user typed travels in files.
worker_command() { echo "sudo -H bash $WORKER_HOME/worker.sh $*"; }

# gcloud reports every connection that it makes, so its remarks are shown only when something fails.
on_workers() {
  each_node ssh_to all "$1" 2>"$stage/$name.errors" || {
    tail -n 40 "$stage/$name.errors" >&2
    return 1
  }
}

tell_workers() { on_workers "$(worker_command "$@")"; }

# The same, for workers that may never have been set up.
ask_workers() { on_workers "if [ -f $WORKER_HOME/worker.sh ]; then $(worker_command "$@"); else echo not set up; fi"; }

# Sets $reports to a line from each worker: idle, running or exit-N, then its owner and its workdir.
poll_workers() {
  reports=$(ask_workers report) || return
  [[ ! $dry_run ]] || reports="exit-0 $owner"
}

running_workdir() { sed -n 's/^running [^ ]* //p' <<<"$reports" | sed -n 1p; }

copy_to() {
  tpu_vm scp "$stage/code.tar.gz" "$stage/tokens" "$stage/code/launch/worker.sh" "$1:comap-inbox/" --worker=all \
    "${SSH_TIMEOUTS[@]/#/--scp-flag=}"
}

# gcloud refuses to copy to several workers if an ssh-agent is running and lacks its key.
offer_ssh_key() {
  local key=~/.ssh/google_compute_engine
  [[ $dry_run || ! $SSH_AUTH_SOCK ]] || ssh-add -T "$key.pub" 2>/dev/null || ssh-add "$key" || true
}

# Stops whatever is running, and makes every worker ready for run number $1.
set_up_workers() {
  say "Setting up the workers."
  on_workers "mkdir -p -m 700 comap-inbox" &&
    offer_ssh_key &&
    each_node copy_to &&
    on_workers "sudo install -D -t $WORKER_HOME comap-inbox/worker.sh && \
$(worker_command setup comap-inbox "$owner" "$1")"
}
