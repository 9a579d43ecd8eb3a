# shellcheck shell=bash
# Shared by .ci/run and .ci/long-run. Each defines ALL_STEPS, and a function step_NAME for each of them.

run_command() {
  printf '\n== [%4ds] %s\n' "$SECONDS" "$*"
  "$@"
}

# Runs the steps that the arguments name, or all of them. With --list it prints their names.
run_steps() {
  local step steps=("$@")
  if [[ ${1:-} == --list ]]; then
    printf '%s\n' "${ALL_STEPS[@]}"
    return
  fi
  [[ $# -gt 0 ]] || steps=("${ALL_STEPS[@]}")
  for step in "${steps[@]}"; do
    if ! declare -F "step_$step" >/dev/null; then
      echo "unknown step '$step'; the steps are: ${ALL_STEPS[*]}" >&2
      return 2
    fi
  done
  for step in "${steps[@]}"; do
    "step_$step"
  done
}
