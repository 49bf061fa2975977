# Sees one run through on one slice, whatever happens to the slice.

# Polls are a minute apart.
SILENT_POLLS=5
STRAGGLING_POLLS=30

# Sets $outcome, and returns when the run is over: finished, refused, stopped, deleted, replaced, or out of retries.
supervise() {
  local job=$1 failures=0
  while true; do
    attempt "$job"
    case $outcome in
      finished | refused | stopped | deleted | replaced | denied) return ;;
      preempted) say "The slice was preempted. The run will resume on a new one." ;;
      *)
        failures=$((failures + 1))
        say "Failure $failures: $outcome."
        ((failures <= retries)) || return 0
        if [[ $outcome == unreachable || $outcome == unallocated ]]; then discard_slice; fi
        ;;
    esac
  done
}

attempt() {
  acquire_slice || return 0
  outcome=setup-failed
  if set_up_workers "$1"; then
    outcome=finished
    [[ ! $selfcheck ]] || run_job selfcheck
    if [[ $outcome == finished ]]; then
      selfcheck=''
      run_job train
    fi
  fi
  case $outcome in
    setup-failed | crashed | interrupted | unreachable)
      # Hosts go down before Google reports a preemption, so the job is not blamed at once.
      pause
      slice_is_up || true
      ;;
  esac
}

# Returns when the slice is ACTIVE, or fails with an $outcome.
acquire_slice() {
  look_patiently
  if [[ $state == ABSENT && $held ]]; then outcome=deleted && return 1; fi
  while true; do
    if [[ $state == ABSENT ]] && ! request_slice; then
      # The first refusal is a quota or a typo. A later one may pass.
      if [[ $requested ]]; then outcome=unallocated && pause; else outcome=denied; fi
      return 1
    fi
    held=yes
    await_slice
    case $state:$initiator in
      ACTIVE:*) return ;;
      ABSENT:* | SUSPENDED:USER) outcome=deleted && return 1 ;;
      FAILED:*) outcome=unallocated && return 1 ;;
    esac
    discard_slice
    state=ABSENT
  done
}

# $held tells a slice that we gave back from one that the user deleted, which must stay deleted.
discard_slice() {
  delete_slice
  held=''
}

slice_is_up() {
  look_patiently
  case $state:$initiator in
    ACTIVE:*) return ;;
    ABSENT:* | DELETING:* | SUSPEND*:USER) outcome=deleted ;;
    FAILED:*) outcome=unallocated ;;
    *) outcome=preempted ;;
  esac
  return 1
}

# Starts `comap $1` on every worker, and sets $outcome when it is over.
run_job() {
  local silent=0 straggling=0
  say "Starting comap $1."
  outcome=unreachable
  tell_workers start "$1" || return 0
  while ((silent < SILENT_POLLS)); do
    pause
    slice_is_up || return 0
    if poll_workers; then silent=0; else silent=$((silent + 1)) && continue; fi
    judge_reports
    [[ $outcome != straggling ]] || ((++straggling < STRAGGLING_POLLS)) || outcome=crashed
    case $outcome in
      running | straggling) ;;
      crashed | refused)
        ask_workers complain >&2 || true
        return 0
        ;;
      *) return 0 ;;
    esac
  done
  outcome=unreachable
}

# The first worker to leave decides, since the others may hang without it.
judge_reports() {
  local condition keeper seen=' '
  while read -r condition keeper _; do
    case $condition:$keeper in
      not:set | *:nobody) seen+='idle ' ;;
      idle:"$owner" | running:"$owner" | exit-*:"$owner") seen+="$condition " ;;
      idle:stopped | running:stopped | exit-*:stopped) seen+='stopped ' ;;
      idle:* | running:* | exit-*:*) seen+='replaced ' ;;
    esac
  done <<<"$reports"
  case $seen in
    *' replaced '*) outcome=replaced ;;
    *' stopped '*) outcome=stopped ;;
    *' exit-2 '*) outcome=refused ;;
    *' exit-143 '*) outcome=interrupted ;;
    *' exit-'[1-9]* | *' idle '* | ' ') outcome=crashed ;;
    *' running '*) if [[ $seen == *' exit-0 '* ]]; then outcome=straggling; else outcome=running; fi ;;
    *) outcome=finished ;;
  esac
}
