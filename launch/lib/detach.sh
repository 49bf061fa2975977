# Moves the supervisor to a small VM of its own, which outlives the laptop and deletes itself in the end.

compute() { perform gcloud compute "$@" --zone="$zone" --project="$project" --quiet; }

detach_supervisor() {
  local vm=$name-supervisor
  save_variables verb name zone project accelerator runtime slices capacity more retries selfcheck lanes \
    workdir workdirs owner vm >"$stage/supervisor"
  compute instances create "$vm" --machine-type=e2-standard-2 --image-family=debian-12 --image-project=debian-cloud \
    --scopes=cloud-platform ||
    refuse "Cannot create the VM $vm. If it exists, it is supervising already: delete it to start another."
  if ! hand_over; then
    compute instances delete "$vm"
    fail "Could not start the supervisor on $vm."
  fi
  say "The supervisor is on $vm, and this machine may go offline. To follow it:"
  say "gcloud compute ssh $vm --zone=$zone --project=$project --command='tail -f comap/supervisor.log'"
}

hand_over() {
  local tries=0
  # A new VM takes a moment to accept SSH.
  until compute ssh "$vm" --command="mkdir -p -m 700 comap comap/code"; do
    ((++tries < 5)) || return
    pause
  done
  # Its service account is not the user, so what it may do is tried while the user is still here to read the answer.
  compute ssh "$vm" --command="gcloud compute tpus queued-resources list --zone=$zone --project=$project >/dev/null" &&
    compute scp "$stage/code.tar.gz" "$stage/tokens" "$stage/supervisor" "$vm:comap/" &&
    compute ssh "$vm" --command="tar -xzf comap/code.tar.gz -C comap/code && \
{ setsid bash comap/code/launch/detached.sh >comap/supervisor.log 2>&1 </dev/null & }"
}
