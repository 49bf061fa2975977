#!/usr/bin/env bash
# Runs as root on each TPU host, or in its container, from /opt/comap. It is bash because it comes before Python does.
set -euo pipefail
home="$(cd "$(dirname "$0")" && pwd)"
UV_VERSION=0.13.15
SECONDS_TO_SAVE=60

# What tpu.sh says of a run, in code/.launch/job. An image that was built without a run has none.
workdir='' cache='' commit='' benchmark='' selfcheck='' sweep='' peers=''
packages=() programs=() mirrors=() arguments=() more=()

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
    apt_install build-essential cmake
  fi
  [[ -x $uv ]] || python3 -m pip install --quiet --target "$home/uv" "uv==$UV_VERSION"
  [[ -x $home/venv/bin/python ]] || "$uv" venv --quiet --clear --managed-python --python 3.11 "$home/venv"
  cd "$home/code"
  "$uv" pip install --quiet --python "$home/venv" --requirements requirements-tpu.txt --editable . "${packages[@]}"
  local program
  for program in "${programs[@]}"; do "install_$program"; done
}

apt_install() {
  apt-get update -qq
  apt-get install -qq -o DPkg::Lock::Timeout=600 "$@"
}

install_java() { apt_install default-jre-headless; }

# TPU images are Ubuntu, whose own Chromium is a snap that cannot read /opt. Playwright's also suits its version.
install_chromium() {
  "$home/venv/bin/playwright" install --with-deps chromium
  local where='from playwright.sync_api import sync_playwright as p
with p() as it: print(it.chromium.executable_path)'
  ln -sf "$("$home/venv/bin/python" -c "$where")" "$home/venv/bin/chromium"
}

bring_inputs() {
  load code/.launch/job
  set -- "${mirrors[@]}"
  while (($#)); do
    mkdir -p "$home/$2"
    gcloud storage rsync "$1" "$home/$2" --recursive --delete-unmatched-destination-objects
    shift 2
  done
  [[ ! $benchmark ]] || "$home/venv/bin/comap" data fetch "$benchmark" --to "$home/$benchmark" >/dev/null
}

# The lock is held for as long as a job lives. Unlike a process id, it cannot outlast a reboot.
running() { ! flock --shared --nonblock "$home/lock" true; }

# start train|selfcheck|eval
verb_start() {
  if running; then return; fi
  exec 9>"$home/lock"
  flock 9
  rm -f "$home/pid" "$home/status" "$home/log"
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
  export PATH=$home/venv/bin:$PATH PYTHONPATH=$home/code/.launch/modules:$home/code PYTHONUNBUFFERED=1
  export COMAP_COMMIT=$commit COMAP_PEERS=$peers
  [[ $1 == selfcheck ]] || arguments+=("${more[@]}")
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
    ((status == 0)) || exit $((status > 128 || status == 75 ? status : 2))
  fi
  verb_become train
}

# table JOB...: compares these runs of a sweep. It needs no chip.
verb_table() {
  local job runs=()
  for job; do
    load "code/.launch/job-$job"
    runs+=("$workdir")
  done
  JAX_PLATFORMS=cpu "$home/venv/bin/comap" ablate --workdir "$sweep" --runs "${runs[@]}"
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
  local quiet=0
  [[ ! -f $home/log ]] || quiet=$(($(date +%s) - $(stat -c %Y "$home/log")))
  # One write, since every worker's report goes down one pipe.
  cat <<<"$(condition) $(grep . "$home/owner" || echo nobody) $workdir"$'\n'"quiet $quiet"
}

verb_status() {
  load code/.launch/job
  echo "$HOSTNAME: $(condition) $workdir"
}

verb_logs() {
  if [[ -f $home/log ]]; then tail -n 200 "$@" "$home/log"; else echo "Nothing has run on $HOSTNAME yet."; fi
}

# JAX's number for this worker, once comap has said it.
verb_process() { grep -so -m 1 '^This is process [0-9]*' "$home/log" || true; }

verb_progress() { [[ $(verb_process) != *' 0' ]] || verb_logs "$@"; }

verb_complain() {
  case $(condition) in
    running | exit-0) ;;
    *) echo "$(verb_status)"$'\n'"$(verb_logs --lines=20)" ;;
  esac
}

"verb_$1" "${@:2}"
