#!/usr/bin/env bash
# Submits a job to SLURM: plans it here, runs it as an array of tasks, and merges when they have all ended.
set -euo pipefail

# Asked for unless your flags, SBATCH_ variables or #SBATCH lines in task.sbatch ask for CPUs, or for memory.
cpus_per_gpu=4 mem_per_gpu=32G

usage="usage: $0 --tasks N [--only LIST] [--ranks R] JOB.yaml [KEY.PATH=VALUE ...] [-- SBATCH_FLAG ...]

  --tasks N    divide the job among N array tasks, each on one node
  --only LIST  submit only these of the N, such as the 2,5 that \`distcap status\` lists, or 0-63%8
  --ranks R    ranks in each task (default: one for each of its GPUs, or one if it has none)

Each GPU comes with $cpus_per_gpu CPUs and $mem_per_gpu of memory, unless your flags for sbatch say otherwise."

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

cpus='' memory='' count='^[1-9][0-9]{0,6}$' range='[0-9]{1,7}(-[0-9]{1,7})?'
((${#job[@]})) || refuse "name a job file."$'\n'"$usage"
[[ $tasks =~ $count ]] || refuse "say how many tasks divide the job, as in --tasks 8 or make slurm TASKS=8."
[[ $ranks == auto || $ranks =~ $count ]] || refuse "--ranks: '$ranks' is not a count."
only=${only:-0-$((tasks - 1))}
[[ $only =~ ^$range(,$range)*(%[1-9][0-9]*)?$ ]] || refuse "--only: '$only' is not a list such as 2,5-7."
ids=${only%\%*}
at_once=${only#"$ids"}
for span in ${ids//,/ }; do
  low=$((10#${span%-*})) high=$((10#${span#*-}))
  ((low <= high)) || refuse "--only: $span names no task. Write the lower number first."
  ((high < tasks)) || refuse "--only: there is no task $high. $tasks tasks count from 0 to $((tasks - 1))."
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

# Left to itself, SLURM gives a task one core, however many GPUs it has.
asked=" $* $(sed -nE 's/^#SBATCH[[:space:]]+([^#]*).*/\1/p' "$here/task.sbatch" | tr '\n\t' '  ') "
asks() { [[ $asked =~ \ ($1) ]] || compgen -e | grep -xE "SBATCH_($2)" >/dev/null; }
defaults=()
if ! asks '--exclusive ' EXCLUSIVE; then
  if asks '--gpus|-G|--(gres|tres-per-task)[= ][^ ]*gpu' 'GPUS.*' || [[ ${SBATCH_GRES-} == *gpu* ]]; then
    cpus=--cpus-per-gpu=$cpus_per_gpu memory=--mem-per-gpu=$mem_per_gpu
  elif [[ $ranks != auto ]]; then
    cpus=--cpus-per-task=$ranks
  fi
  asks '--cpus-per|-c|--mincpus|--tres-per-task[= ][^ ]*cpu' 'CPUS_PER.*' || defaults+=($cpus)
  asks '--mem[= ]|--mem-per' 'MEM_PER.*' || defaults+=($memory)
fi

# An array's ids must stay below MaxArraySize, and their number within max_array_tasks.
array_size=$tasks
for limit in $(scontrol show config | sed -nE 's/.*(MaxArraySize *= |max_array_tasks=)([1-9][0-9]*).*/\2/p'); do
  ((limit >= array_size)) || array_size=$limit
done

# The chosen tasks that fall in the array which starts at task $1, as its own ids.
ids_from() {
  local span low high list=''
  for span in ${ids//,/ }; do
    low=$((10#${span%-*} - $1)) high=$((10#${span#*-} - $1))
    low=$((low > 0 ? low : 0)) high=$((high < array_size ? high : array_size - 1))
    if ((low < high)); then list+=,$low-$high; elif ((low == high)); then list+=,$low; fi
  done
  echo "${list#,}"
}

submit() {
  local reply
  reply=$(sbatch --parsable --export=ALL "$@") && echo "${reply%%;*}"
}

distcap plan --write "${job[@]}"
mkdir -p slurm-logs
echo
arrays='' array=''
for ((first = 0; first < tasks; first += array_size)); do
  list=$(ids_from "$first")
  [[ -n $list ]] || continue
  flags=("$@" --array="$list$at_once")
  # A limit on tasks at once holds within one array, so under a limit the arrays take turns.
  [[ -z $at_once || -z $array ]] || flags+=(--dependency="afterany:$array")
  flags+=("$here/task.sbatch")
  ((first == 0)) || flags+=(--first-task="$first")
  flags+=("$tasks" "$ranks" "${job[@]}")
  # A default must not be the reason that a smaller node turns the job away.
  until array=$(submit ${defaults[@]+"${defaults[@]}"} "${flags[@]}"); do
    if ((${#defaults[@]} == 0)); then
      [[ -z $arrays ]] || echo "error: tasks from $first on were not accepted. Submit them later, with --only." >&2
      exit 1
    fi
    last=$((${#defaults[@]} - 1))
    echo "warning: trying again without the default ${defaults[last]}. Ask for what your nodes have, after --." >&2
    unset 'defaults[last]'
  done
  arrays+=" $array"
  ((first == 0)) || list="$first + ($list)"
  printf 'Submitted array %s: tasks %s of %s. Their logs go to slurm-logs/.\n' "$array" "$list" "$tasks"
done

# For the merge, should it find that the budget has yet to be made up.
printf -v DISTCAP_SUBMIT_ONE_TASK '%q ' sbatch --export=ALL ${defaults[@]+"${defaults[@]}"} "$@" --array=0 \
  "$here/task.sbatch" 1 "$ranks"
export DISTCAP_SUBMIT_ONE_TASK
# After any ending, since a job that waits for success pends for ever once a task fails.
merging=(--dependency="afterany${arrays// /:}" --kill-on-invalid-dep=yes "$here/merge.sbatch" "${job[@]}")
# Some partitions turn away a job that asks for no GPU.
merge=$(submit ${merge_flags[@]+"${merge_flags[@]}"} "${merging[@]}" 2>/dev/null || submit "$@" "${merging[@]}") || {
  echo "error: the tasks will run, but the merge was not accepted. Run \`distcap merge\` when they end." >&2
  exit 1
}
printf 'Submitted merge %s, to run after them. To cancel all: scancel%s %s\n' "$merge" "$arrays" "$merge"
