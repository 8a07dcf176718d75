#!/usr/bin/env bash
# Submits a job to SLURM: plans it here, runs it as an array of tasks, and merges when they have all ended.
set -euo pipefail

usage="usage: $0 --tasks N [--only LIST] [--ranks R] JOB.yaml [KEY.PATH=VALUE ...] [-- SBATCH_FLAG ...]

  --tasks N    divide the job among N array tasks, each on one node
  --only LIST  submit only these of the N, such as the 2,5 that \`distcap status\` lists, or 0-63%8
  --ranks R    ranks in each task (default: one for each of its GPUs, or one if it has none)"

refuse() {
  printf 'error: %s\n' "$1" >&2
  exit 2
}

tasks='' only='' ranks=auto job=()
while (($#)); do
  case $1 in
    --tasks=* | --only=* | --ranks=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --tasks | --only | --ranks)
      [[ -n ${2-} ]] || refuse "$1 needs a value."
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    -h | --help) echo "$usage" && exit ;;
    --) shift && break ;;
    -*) refuse "$1 is not an option of this script. Flags for sbatch go last, after --." ;;
    *) job+=("$1") ;;
  esac
  shift
done
# What is left in "$@" is for sbatch.

count='^[1-9][0-9]{0,6}$' range='[0-9]{1,7}(-[0-9]{1,7})?'
((${#job[@]})) || refuse "name a job file."$'\n'"$usage"
[[ $tasks =~ $count ]] || refuse "say how many tasks share the job, as in --tasks 8 or make slurm TASKS=8."
[[ $ranks == auto || $ranks =~ $count ]] || refuse "--ranks: '$ranks' is not a count."
only=${only:-0-$((tasks - 1))}
[[ $only =~ ^$range(,$range)*(%[1-9][0-9]*)?$ ]] || refuse "--only: '$only' is not a list such as 2,5-7."
ids=${only%\%*}
for id in ${ids//[,-]/ }; do
  ((10#$id < tasks)) || refuse "--only: there is no task $id. $tasks tasks count from 0 to $((tasks - 1))."
done

# The merge keeps the account, partition and the like, but does not queue for GPUs or for days.
merge_flags=()
for word; do
  case ${word%%=*} in
    --array | -a* | --nodes | -N* | --ntasks | --ntasks-per-* | -n* | --chdir | -D* | --wrap)
      refuse "$word: each task is one launch on one node, in this folder. Use --tasks, --only and --ranks."
      ;;
    --*gpu* | -G* | --gres* | --mem* | --cpus-per-task | -c* | --exclusive | --time | --time-min | -t*) keep='' ;;
    -*) keep=yes ;;
  esac
  [[ -z ${keep-} ]] || merge_flags+=("$word")
done

command -v sbatch >/dev/null || refuse "sbatch is not on the PATH. Run this where you submit SLURM jobs."
command -v distcap >/dev/null || refuse "distcap is not on the PATH. Activate the environment that has it."
# The tasks inherit this PATH, and must find the accelerate that was installed with distcap.
PATH=$(dirname "$(realpath "$(command -v distcap)")"):$PATH
here=$(dirname "$(realpath "$0")")

submit() {
  local reply
  reply=$(sbatch --parsable --export=ALL "$@") && echo "${reply%%;*}"
}

distcap plan --write "${job[@]}"
mkdir -p slurm-logs
array=$(submit "$@" --array="$only" "$here/task.sbatch" "$tasks" "$ranks" "${job[@]}")
printf '\nSubmitted array %s: tasks %s of %s. Their logs go to slurm-logs/.\n' "$array" "$only" "$tasks"

# After any ending, since a job that waits for success pends for ever once a task fails.
merging=(--dependency="afterany:$array" --kill-on-invalid-dep=yes "$here/merge.sbatch" "${job[@]}")
# Some partitions turn away a job that asks for no GPU.
merge=$(submit ${merge_flags[@]+"${merge_flags[@]}"} "${merging[@]}" 2>/dev/null || submit "$@" "${merging[@]}") || {
  echo "error: the tasks will run, but the merge was not accepted. Run \`distcap merge\` when they end." >&2
  exit 1
}
printf 'Submitted merge %s, to run after them. To cancel both: scancel %s %s\n' "$merge" "$array" "$merge"
