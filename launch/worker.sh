#!/usr/bin/env bash
# Runs as root on each TPU host, or in its container, from /opt/comap. tpu.sh calls it.
set -euo pipefail
home="$(cd "$(dirname "$0")" && pwd)"
UV_VERSION=0.13.15
SECONDS_TO_SAVE=60

# What tpu.sh says of a run, in code/.launch/job. An image that was built without a run has none.
workdir='' cache='' commit='' weights='' data='' benchmark='' selfcheck='' packages=() arguments=() training=()

load() {
  # shellcheck source=/dev/null
  if [[ -f $home/$1 ]]; then source "$home/$1"; fi
}

# setup INBOX OWNER JOB: replaces whatever was here. gcloud repeats a command after a lost connection, which is safe.
verb_setup() {
  verb_stop "$2"
  rm -rf "$home/code" "$home/status"
  mkdir "$home/code"
  tar -xzf "$1/code.tar.gz" -C "$home/code" --no-same-owner --warning=no-unknown-keyword
  cp "$home/code/.launch/job-$3" "$home/code/.launch/job"
  install -m 600 "$1/tokens" "$home/tokens"
  verb_install
  bring_inputs
}

# TPU images may have no Python 3.11, so uv brings one.
verb_install() {
  local uv=$home/uv/bin/uv
  load code/.launch/job
  load tokens
  if ((${#packages[@]})) && ! { command -v g++ && command -v make && command -v cmake; } >/dev/null; then
    apt-get update -qq
    apt-get install -qq -o DPkg::Lock::Timeout=600 build-essential cmake
  fi
  [[ -x $uv ]] || python3 -m pip install --quiet --target "$home/uv" "uv==$UV_VERSION"
  [[ -x $home/venv/bin/python ]] || "$uv" venv --quiet --clear --managed-python --python 3.11 "$home/venv"
  cd "$home/code"
  "$uv" pip install --quiet --python "$home/venv" --requirements requirements-tpu.txt --editable . "${packages[@]}"
}

bring_inputs() {
  load code/.launch/job
  mirror "$weights" "$home/weights"
  mirror "$data" "$home/data"
  [[ ! $benchmark ]] || "$home/venv/bin/comap" data fetch "$benchmark" --to "$home/$benchmark" >/dev/null
}

mirror() {
  [[ $1 ]] || return 0
  mkdir -p "$2"
  gcloud storage rsync "$1" "$2" --recursive --delete-unmatched-destination-objects
}

# The lock is held for as long as a job lives. Unlike a process id, it cannot outlast a reboot.
running() { ! flock --shared --nonblock "$home/lock" true; }

# start train|selfcheck
verb_start() {
  if running; then return; fi
  exec 9>"$home/lock"
  flock 9
  rm -f "$home/pid" "$home/status"
  setsid bash "$home/worker.sh" keep "$1" >"$home/log" 2>&1 </dev/null &
}

# Outlives the SSH connection, to record how the job ended.
verb_keep() {
  local status=0
  load code/.launch/job
  trap : TERM HUP
  setsid --wait bash "$home/worker.sh" become "$1" 9>&- || status=$?
  # Environment workers that lost their parent.
  kill -KILL -- "-$(cat "$home/pid")" 2>/dev/null || true
  rm -f "$home/pid"
  timeout 60 gcloud storage cp "$home/log" "$workdir/.launch/$(date -u +%Y%m%dT%H%M%S)-$1-$HOSTNAME.log" \
    >/dev/null 2>&1 9>&- || true
  echo "$status" >"$home/status"
}

verb_become() {
  echo $$ >"$home/pid"
  load code/.launch/job
  load tokens
  # Naming the TPU makes JAX fail if it cannot reach the chips. It would otherwise train on the CPU.
  export JAX_PLATFORMS=tpu,cpu JAX_COMPILATION_CACHE_DIR=$cache ALFWORLD_DATA=$home/alfworld
  export PYTHONPATH=$home/code PYTHONUNBUFFERED=1 COMAP_COMMIT=$commit
  [[ $1 != train ]] || arguments+=("${training[@]}")
  echo "comap $1 on $HOSTNAME, from commit $commit"
  cd "$home/code"
  exec "$home/venv/bin/comap" "$1" --distributed "${arguments[@]}"
}

# A pod's whole life. The workdir has a config once training has begun, so a restart is not checked again.
verb_container() {
  local status=0
  bring_inputs
  if [[ $selfcheck ]] && ! gcloud storage ls "$workdir/config.gin" >/dev/null 2>&1; then
    bash "$home/worker.sh" become selfcheck || status=$?
    ((status == 0)) || exit $((status > 128 ? status : 2))
  fi
  verb_become train
}

# stop [OWNER]: a supervisor that finds another owner here lets go.
verb_stop() {
  if [[ ${1:-} ]]; then
    echo "$1" >"$home/owner.$$"
    mv "$home/owner.$$" "$home/owner"
  fi
  local waited=0 signalled=''
  while running; do
    if ((waited++ >= SECONDS_TO_SAVE)); then
      kill -KILL -- "-$(cat "$home/pid")" || true
    elif [[ ! $signalled ]] && kill -TERM "$(cat "$home/pid")"; then
      signalled=yes
    fi 2>/dev/null
    sleep 1
  done
}

condition() {
  if running; then
    echo running
  elif [[ -f $home/status ]]; then
    echo "exit-$(cat "$home/status")"
  else
    echo idle
  fi
}

# A report never has a blank owner: the supervisor would take it for a successor, and leave the slice billed.
verb_report() {
  load code/.launch/job
  echo "$(condition) $(grep . "$home/owner" || echo nobody) $workdir"
}

verb_status() {
  load code/.launch/job
  echo "$HOSTNAME: $(condition) $workdir"
}

verb_logs() {
  if [[ -f $home/log ]]; then tail -n 200 "$@" "$home/log"; else echo "Nothing has run on $HOSTNAME yet."; fi
}

verb_complain() {
  case $(condition) in
    running | exit-0) ;;
    *) echo "$(verb_status)"$'\n'"$(verb_logs --lines=20)" ;;
  esac
}

"verb_$1" "${@:2}"
