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

exec distcap merge "$@"
