# Gathers what the workers need, once, so that later edits here do not change a run after a preemption.
#
#   $stage/tokens                 secrets, which go nowhere but over SSH
#   $stage/code/                  the checkout, packed as code.tar.gz
#   $stage/code/.launch/          gin files, local packages, and job-N: the variables of run N for worker.sh

open_stage() {
  stage=$(mktemp -d "${TMPDIR:-/tmp}/comap.XXXXXX")
  owner=$(date -u +%Y%m%dT%H%M%S)-$$
  requested=''
  trap 'rm -rf "$stage"' EXIT
}

# Sets $workdirs, with one for each variant and seed.
stage_runs() {
  local variant seed folder
  extras=$stage/code/.launch workdirs=() uploaded=''
  shared=$(cut -d/ -f1-3 <<<"$workdir")/.comap
  copy_sources "$launch/.." "$stage/code"
  mkdir -p "$extras"
  stage_packages
  for variant in "${variants[@]:-}"; do
    for seed in "${seeds[@]:-}"; do
      folder=$workdir
      [[ $verb != sweep ]] || folder+="/$(basename "${variant:-base}" .gin)${seed:+/seed-$seed}"
      [[ $'\n'$(printf '%s\n' "${workdirs[@]}")$'\n' != *$'\n'"$folder"$'\n'* ]] ||
        refuse "Two runs would share $folder. Give each seed once, and each config a name of its own."
      stage_job "${#workdirs[@]}" "$folder" "$seed" "${configs[@]}" ${variant:+"$variant"}
      workdirs+=("$folder")
    done
  done
  stage_tokens
  # The variable keeps macOS's tar from adding a ._ file for each file.
  COPYFILE_DISABLE=1 tar -czf "$stage/code.tar.gz" -C "$stage/code" .
  # This records the very code that ran, and finds a wrong bucket before hours in the queue.
  perform gcloud storage cp "$stage/code.tar.gz" "$workdir/.launch/code-$owner.tar.gz" --project="$project" ||
    refuse "Cannot write to $workdir. Check that the bucket exists, and that you may write to it."
}

# Copies a project as it is now: uncommitted and untracked files too, but no ignored ones and no .env.
copy_sources() {
  local file
  mkdir -p "$2"
  (
    cd "$1" || exit
    if [[ $(git ls-files 2>/dev/null) ]]; then
      git ls-files -z --cached --others --exclude-standard
    else
      find . \( -name '.?*' -o -name __pycache__ -o -path ./runs -o -path ./venv \) -prune -o ! -type d -print0
    fi | while IFS= read -r -d '' file; do
      if [[ -e $file && ${file##*/} != .env ]]; then printf '%s\0' "$file"; fi
    done | COPYFILE_DISABLE=1 tar -chf - --null -T -
  ) | tar -xf - -C "$2"
}

# Sets $packages to arguments for pip, which runs in the workers' copy of the checkout.
stage_packages() {
  local requirement path copy
  packages=()
  for requirement in "${requirements[@]}"; do
    path=${requirement%%\[*} copy=.launch/package-${#packages[@]}
    if [[ $path == . && $requirement != . ]]; then
      packages+=("--editable=$requirement")
    elif [[ -f $path/pyproject.toml || -f $path/setup.py ]]; then
      copy_sources "$path" "$stage/code/$copy"
      packages+=("--editable=./$copy${requirement#"$path"}")
    elif [[ $path == [./~]* || -f $path ]]; then
      refuse "--pip $requirement is no folder with a pyproject.toml or a setup.py."
    else
      packages+=("$requirement")
    fi
  done
}

# Writes job $1 for workdir $2, seed $3, and the configs that follow.
# shellcheck disable=SC2034  # save_variables reads them by name.
stage_job() {
  local job=$1 workdir=$2 seed=$3 whole=$stage/whole.gin cache=$shared/compilation
  local config file copy binding weights data arguments=() training=() benchmark='' commit
  : >"$whole"
  for config in "${@:4}"; do
    file=$(find_config "$config") || exit
    copy=.launch/$job-${#arguments[@]}-${file##*/}
    flatten "$file" >"$stage/code/$copy"
    cat "$stage/code/$copy" >>"$whole"
    [[ $file == "$launch/../configs/"* ]] || config=$copy
    arguments+=(--config "$config")
  done
  for binding in "${bindings[@]}"; do
    printf '%s\n' "$binding" >>"$whole"
    arguments+=(--set "$binding")
  done

  share_folder weights Model.pretrained
  share_folder data Env.data_dir
  if [[ $(string_setting Env.name "$whole") == alfworld && ! $(string_setting Env.data_dir "$whole") ]]; then
    benchmark=alfworld
    [[ ! $ALFWORLD_DATA ]] || ((job)) || say "Workers will fetch the official games. To send yours, set Env.data_dir."
  fi
  arguments+=(--workdir "$workdir")
  training=(${seed:+--seed "$seed"} ${init_from:+--init-from "$init_from"})
  commit=$(git -C "$launch" describe --always --dirty 2>/dev/null) || commit=unknown
  save_variables workdir cache commit packages weights data benchmark arguments training selfcheck >"$extras/job-$job"
  [[ ! $dry_run ]] || show comap train --distributed "${arguments[@]}" "${training[@]}"
}

# If setting $2 names a folder, sets variable $1 to its copy in the bucket, and points the setting at the workers' copy.
share_folder() {
  local folder url=''
  folder=$(string_setting "$2" "$whole")
  folder=${folder/#\~\//$HOME/}
  if [[ $folder == gs://* ]]; then
    url=${folder%/}
  elif [[ -d $folder ]]; then
    # Named by its listing, so that an unchanged folder is sent once and a changed one is not taken for it.
    url=$shared/$1-$(cd "$folder" && { pwd && find -L . -type f -exec ls -lLn {} + | sort; } | cksum | tr ' ' -)
    [[ $uploaded == *"$url;"* ]] ||
      perform gcloud storage rsync "$folder" "$url" --recursive --no-ignore-symlinks --project="$project" ||
      refuse "Cannot copy $folder to $url."
    uploaded+="$url;"
  elif [[ $folder == [./]* || ($folder && $1 == data) ]]; then
    say "Warning: there is no folder $folder here, so $2 works only if the workers have it."
  fi
  printf -v "$1" %s "$url"
  [[ ! $url ]] || arguments+=(--set "$2 = \"$WORKER_HOME/$1\"")
}

stage_tokens() (
  set +x
  umask 077
  for variable in ${HF_TOKEN:+HF_TOKEN} "${variables[@]}"; do
    printf 'export %s=%q\n' "$variable" "$(printenv "$variable")"
  done >"$stage/tokens"
)
