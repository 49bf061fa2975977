# What the user reads: progress, errors, and the commands of a dry run.

# A dry run's commands go here, even from inside $(...).
exec 3>&1

say() { printf '%s %s: %s\n' "$(date +%H:%M:%S)" "$name${dry_run:+ (dry run)}" "$*" >&2; }

fail() {
  printf 'tpu.sh: error: %s\n' "$*" >&2
  exit 1
}

# For a user's mistake.
refuse() {
  printf 'tpu.sh: error: %s\n' "$*" >&2
  exit 2
}

# Prints a command so that it can be pasted into a shell.
show() {
  local word line=
  for word; do
    [[ $word =~ ^[-A-Za-z0-9_./:=@,+]+$ ]] || word="'$(printf '%s\n' "$word" | sed "s/'/'\\\\''/g")'"
    line+="${line:+ }$word"
  done
  printf '%s\n' "$line" >&3
}

# Everything that reaches Google goes through here.
perform() { if [[ $dry_run ]]; then show "$@"; else "$@" 3>&-; fi; }

pause() { [[ $dry_run ]] || sleep 60; }

# Prints assignments that give the named variables their present values in another shell.
save_variables() {
  local variable elements element
  for variable; do
    elements="${variable}[@]"
    printf '%s=(' "$variable"
    for element in "${!elements}"; do printf ' %q' "$element"; done
    printf ' )\n'
  done
}
