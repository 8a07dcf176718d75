#!/usr/bin/env bash
# One task of the array: runs its node's ranks, and goes back into the queue if it is warned or preempted.
# submit.sh starts it as: task.sbatch [--first-task=N] TASKS RANKS JOB.yaml [KEY.PATH=VALUE ...]
#SBATCH --job-name=distcap
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --output=slurm-logs/%x-%A_%a.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
set -u

# Load your site's modules here, if it needs any.

# Ends the round trips of a task whose time limit is too short for it to finish a shard.
most_restarts=100

# A job of more tasks than MaxArraySize is several arrays, whose ids each start from 0.
first_task=0
[[ $1 != --first-task=* ]] || { first_task=${1#*=} && shift; }
tasks=$1 ranks=$2
shift 2
task=$((first_task + SLURM_ARRAY_TASK_ID)) restarts=${SLURM_RESTART_COUNT:-0}
# Not SLURM_JOB_ID, which for one of the tasks is also the id of the whole array.
this_job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
say() { echo "task $task of $tasks: $1"; }

IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES-}"
gpus=${SLURM_GPUS_ON_NODE:-${#visible[@]}}
[[ $ranks != auto ]] || ranks=$((gpus > 1 ? gpus : 1))
# Inherited from a shell that srun or a launcher started, these would make a lone rank skip most of its task.
unset RANK WORLD_SIZE SLURM_STEP_NUM_TASKS

if ((ranks == 1)); then
  # accelerate would kill a lone process 5 s after a signal, perhaps in the middle of its last upload.
  launch=(distcap generate)
else
  # --multi_gpu starts real ranks on CPUs too. Port 0 lets several tasks run on one node.
  launch=(accelerate launch --multi_gpu --num_processes "$ranks" --num_machines 1 --machine_rank 0 --gpu_ids all
    --main_process_port 0 --mixed_precision no --dynamo_backend no --quiet -m distcap.generate)
fi

# Both signals go on as TERM: USR1 would kill accelerate and leave its ranks running.
signal='' launcher=''
pass_on() { [[ -z $launcher ]] || kill -TERM "$launcher" 2>/dev/null; }
trap 'signal=${signal:-USR1}; pass_on' USR1
trap 'signal=TERM; pass_on' TERM

say "starting on $HOSTNAME (ranks: $ranks, GPUs: $gpus, restarts: $restarts)"
"${launch[@]}" --task "$task/$tasks" "$@" &
launcher=$!
[[ -z $signal ]] || pass_on
# A signal ends a wait early, while the ranks are still publishing.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?
launcher=''
((status != 0)) && [[ -n $signal ]] || exit "$status"

# scancel and preemption both send TERM, and only the job's record tells them apart.
if [[ $signal == TERM && $(scontrol show job "$this_job") != *PreemptTime=[0-9]* ]]; then
  say "stopped from outside"
elif ((restarts >= most_restarts)); then
  say "not requeued after $restarts restarts. Check that its time limit lets it finish shards, and resubmit it."
else
  say "requeueing"
  scontrol requeue "$this_job"
fi
exit 75
