# Counts passed, failed and skipped checks across processes, and prints the closing line.
# shellcheck shell=bash

tally=$(mktemp)
trap 'rm -f "$tally" "$tally".*' EXIT

# record PASSED FAILED SKIPPED LABEL
record() { echo "$*" >> "$tally"; }

# record_output LABEL COMMAND...: shows and adds up a command that ends with `N passed, N failed, N skipped`.
record_output() {
  local status=0 log=$tally.$BASHPID pattern='^([0-9]+) passed, ([0-9]+) failed, ([0-9]+) skipped$'
  # The command's own total is labelled, so that only the closing line reads as a total.
  "${@:2}" | tee "$log" | sed -uE "s/$pattern/$1: passed \1, failed \2, skipped \3/" || status=$?
  if [[ $(tail -n 1 "$log") =~ $pattern ]]; then
    record "${BASH_REMATCH[@]:1}" "$1"
    ((status == 0 || BASH_REMATCH[2] > 0)) && return
  fi
  record 0 1 0 "$1 (ended with status $status)"
}

# check LABEL COMMAND...: one item of the tally. Output is held back, so that parallel checks do not interleave.
check() {
  local output status
  # Not part of an `if` or `||`, where bash would ignore errors inside a function.
  set +e
  output=$(set -e; "${@:2}" 2>&1)
  status=$?
  set -e
  record $((status == 0)) $((status != 0)) 0 "$1"
  ((status == 0)) || printf 'FAILED %s\n%s\n' "$1" "$output"
}

# check_each COMMAND...: runs COMMAND FILE on every core, for each file on standard input.
check_each() {
  local file begun=0
  while read -r file; do
    if ((begun++ >= TYPESHARD_JOBS)); then wait -n || true; fi
    check "$* $file" "$@" "$file" < /dev/null &
  done
  wait
}

# Fails if any check did.
print_total() {
  awk '{ passed += $1; failed += $2; skipped += $3; label = $0; sub(/^[0-9]+ [0-9]+ [0-9]+ /, "", label) }
       $3 { print "SKIPPED " label }
       $2 { print "FAILED " label }
       END { printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped; exit failed > 0 }' "$tally"
}
