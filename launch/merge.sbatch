#!/usr/bin/env bash
# Runs when every task has ended: writes the manifest, or fails and lists the tasks to resubmit.
# submit.sh starts it as: merge.sbatch JOB.yaml [KEY.PATH=VALUE ...]
#SBATCH --job-name=distcap-merge
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --time=30
#SBATCH --output=slurm-logs/%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue

said=$(distcap merge "$@" 2>&1)
status=$?
printf '%s\n' "$said"

# Tasks that end together can each miss that the other has. What they leave to do needs the model, and so a task.
if ((status == 1)) && [[ $said == *'needs a further round'* && -n ${DISTCAP_SUBMIT_ONE_TASK-} ]]; then
  eval "$DISTCAP_SUBMIT_ONE_TASK"' "$@"' && echo "That task runs the round and writes the manifest."
fi
exit "$status"
