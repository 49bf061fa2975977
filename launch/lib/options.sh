# Turns the command line into variables, and refuses mistakes before anything costs money.

options_of() {
  local slice="--topology --slices --spot --reserved --" supervisor="--detach --retries --no-selfcheck"
  local run="--workdir --config --set --seed --init-from --pip"
  case $1 in
    train) echo "$slice $run --env $supervisor" ;;
    sweep) echo "$slice $run --env $supervisor --each --max-slices" ;;
    gke) echo "$run --topology --slices --cluster --image --no-selfcheck --" ;;
    create) echo "$slice" ;;
    setup | selfcheck | run) echo "$run --env" ;;
    logs) echo "--worker --follow" ;;
    ssh) echo "--worker --" ;;
    status | stop | delete) ;;
    *) refuse "There is no verb '$1'. See launch/tpu.sh --help." ;;
  esac
}

takes() { [[ " $accepted " == *" $1 "* ]]; }

parse_options() {
  verb=$1 name=$2
  accepted="--zone --project --dry-run $(options_of "$verb")"
  [[ $name =~ ^[[:lower:]]([-[:lower:][:digit:]]{0,38}[[:lower:][:digit:]])?$ ]] ||
    refuse "'$verb' needs a name next: up to 40 lower-case letters, digits and hyphens, as in \`$verb my-run\`."
  shift 2

  zone='' project='' topology='' capacity='' workdir='' init_from='' cluster='' image='' dry_run='' detach='' follow=''
  slices=1 retries=3 max_slices=2 worker=0 selfcheck=yes
  configs=() bindings=() variants=() seeds=() requirements=() variables=() more=()
  while (($#)); do
    local option=${1%%=*}
    takes "$option" || refuse "'$verb' takes no '$option'. It takes: $accepted"
    case $1 in
      --) more=("${@:2}") && break ;;
      --dry-run) dry_run=yes ;;
      --detach) detach=yes ;;
      --follow) follow=yes ;;
      --no-selfcheck) selfcheck='' ;;
      --spot | --reserved)
        [[ ${capacity:-$1} == "$1" ]] || refuse "Give --spot or --reserved, not both."
        capacity=$1
        ;;
      *=*) set_option "$option" "${1#*=}" ;;
      *) set_option "$option" "$2" && shift ;;
    esac
    shift
  done
  check_options
}

set_option() {
  [[ $2 && $2 != --* ]] || refuse "$1 needs a value."
  case $1 in
    --zone) zone=$2 ;;
    --project) project=$2 ;;
    --topology) topology=$2 ;;
    --workdir) workdir=${2%/} ;;
    --init-from) init_from=$2 ;;
    --cluster) cluster=$2 ;;
    --image) image=$2 ;;
    --worker) worker=$2 ;;
    --config) configs+=("$2") ;;
    --set) bindings+=("$2") ;;
    --each) variants+=("$2") ;;
    --pip) requirements+=("$2") ;;
    --env) check_variable "$2" && variables+=("$2") ;;
    --seed) check_number "$@" 0 && seeds+=("$2") ;;
    --slices) check_number "$@" 1 && slices=$2 ;;
    --retries) check_number "$@" 0 && retries=$2 ;;
    --max-slices) check_number "$@" 1 && max_slices=$2 ;;
    *) refuse "$1 takes no value." ;;
  esac
}

check_number() {
  if ! [[ $2 =~ ^(0|[1-9][0-9]{0,9})$ ]] || (($2 < $3)); then refuse "$1 needs a whole number from $3 up, not '$2'."; fi
}

# Neither message repeats the argument, which may be a token given by mistake.
check_variable() {
  [[ $1 =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || refuse "--env takes a variable's name alone. Export its value first."
  printenv "$1" >/dev/null || refuse "--env names a variable that is not exported. Export it first."
}

check_options() {
  if takes --topology; then choose_accelerator; fi
  if takes --workdir; then
    [[ $workdir =~ ^gs://[^/]+(/.+)?$ ]] || refuse "Give --workdir gs://BUCKET/RUN. A slice's disks do not last."
    [[ ${init_from:-gs://} == gs://* ]] || refuse "--init-from must be on gs://, where the workers can read it."
  fi
  [[ $verb == sweep ]] || ((${#seeds[@]} < 2)) || refuse "Only 'sweep' takes more than one --seed."
  [[ $verb != sweep ]] || ((max_slices >= slices)) || refuse "--max-slices must be at least --slices."
  [[ $verb != gke || ($cluster && $image) ]] || refuse "'gke' needs --cluster CLUSTER and --image REGISTRY/IMAGE."
  [[ ${image##*/} != *[:@]* ]] || refuse "Give --image without a tag. Each submission gets a new one."
  [[ $worker =~ ^(all|([0-9]+:)?[0-9]+)$ ]] || refuse "--worker is N, SLICE:N or all, not '$worker'."
  [[ $verb$worker != sshall ]] || ((${#more[@]})) || refuse "--worker all needs a command, after --."
  [[ $follow$worker != yesall ]] || refuse "--follow takes one worker at a time."

  require_program gcloud
  if [[ $verb == gke ]]; then require_program docker && require_program xpk; fi
  # Read once, so that a later `gcloud config set` does not move a supervisor to another project.
  zone=${zone:-$(gcloud_default compute/zone ZONE)}
  project=${project:-$(gcloud_default core/project PROJECT)}
  [[ $zone ]] || refuse "Give --zone, or run \`gcloud config set compute/zone ZONE\`."
  [[ $project ]] || refuse "Give --project, or run \`gcloud config set project PROJECT\`."
}

choose_accelerator() {
  local size=${topology##*-} sizes='^(1|4|8|16|32|64|128|256)$'
  case ${topology%-*} in
    v4) accelerator=v4-$size runtime=tpu-ubuntu2204-base sizes='' ;;
    v5p) accelerator=v5p-$size runtime=v2-alpha-tpuv5 sizes='' ;;
    v5e | v5litepod) accelerator=v5litepod-$size runtime=v2-alpha-tpuv5-lite ;;
    v6e) accelerator=v6e-$size runtime=v2-alpha-tpuv6e ;;
    *) refuse "Give a --topology such as v4-32, v5e-16, v5p-8 or v6e-8${topology:+, not $topology}." ;;
  esac
  if [[ $sizes ]]; then
    [[ $size =~ $sizes ]] || refuse "There is no $topology. Its sizes are 1, 4, 8, 16, 32, 64, 128 and 256."
  elif ! [[ $size =~ ^[1-9][0-9]*$ ]] || ((size % 8)); then
    refuse "There is no $topology. Its sizes are multiples of 8."
  fi
}

require_program() { [[ $dry_run ]] || command -v "$1" >/dev/null || refuse "'$verb' needs $1. Install it."; }

gcloud_default() { if [[ $dry_run ]]; then echo "$2"; else gcloud config get "$1" 2>/dev/null || true; fi; }
