# shellcheck shell=bash disable=SC2034
# Records a call, checks it against flags.txt, and sets $command, $flag and $words.
tool=${0##*/} command='' words=()
declare -A flag
printf -v call '%s\x1f' "$tool" "$@"
printf '%s\x1e' "$call" >>"$CLOUD/calls"

reject() {
  echo "$tool $command: $*" | tee -a "$CLOUD/rejected" >&2
  exit 2
}

while IFS=: read -r known allowed; do
  if [[ "$tool $* " == "$known "* ]]; then command=${known#* } && break; fi
done <"$STAND_INS/flags.txt"
[[ $command ]] || reject "unknown command in $*"
for _ in $command; do shift; done
for word; do
  name=${word%%=*}
  [[ $word != *=* ]] || name+='='
  if [[ $word != -* ]]; then
    words+=("$word")
  elif [[ "${allowed//!/} " == *" $name "* ]]; then
    flag[${name%=}]=${word#*=}
  else
    reject "unknown flag $word"
  fi
done
for name in $allowed; do
  [[ $name != *! || ${flag[${name%%[=!]*}]} ]] || reject "missing $name"
done
