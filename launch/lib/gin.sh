# Reads just enough gin to tell what a run needs from this machine, where comap may not be installed.

# Prints the file for config $1, looking where comap does. $2 is the folder of the file that includes it.
find_config() {
  local path=${1/#\~\//$HOME/} beside='' candidate
  [[ $path == /* ]] || beside=${2:-.}/$path
  for candidate in "$beside" "$path" "$launch/../configs/$1" "$launch/../configs/$1.gin"; do
    if [[ -f $candidate ]]; then
      printf '%s\n' "$candidate"
      return
    fi
  done
  refuse "'$1' is no file and no packaged config."
}

# Prints gin file $1 with its includes written out, so that it needs no other file.
flatten() {
  local depth=${2:-0} folder line included pattern="^include[[:space:]]*[\"']([^\"']+)[\"']"
  ((depth < 20)) || refuse "$1 includes itself."
  folder=$(dirname "$1")
  while IFS= read -r line || [[ $line ]]; do
    line=${line#$'\xef\xbb\xbf'}
    if [[ $line =~ $pattern ]]; then
      included=$(find_config "${BASH_REMATCH[1]}" "$folder") || exit
      flatten "$included" $((depth + 1))
    else
      printf '%s\n' "$line"
    fi
  done <"$1"
}

# Prints the string that gin file $2 last gives to setting $1, or nothing if its last value is no plain string.
string_setting() {
  sed -n "s/^[[:space:]]*$1[[:space:]]*=[[:space:]]*//p" "$2" |
    sed -n -e '$!d' -e 's/^"\([^"]*\)".*/\1/p' -e "s/^'\([^']*\)'.*/\1/p"
}
