#!/usr/bin/env bash
# sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 deploy/train.sbatch [OPTIONS] train.py [ARGS...]
#
# Submit it from a folder that the nodes share: the run folder is made there, and a requeue resumes it.
# OPTIONS are Regroup's, and replace those below. To be told of trouble, export REGROUP_ON_EVENT.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append

options=(
  --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}"
  # Any number of faults in a week, but no loop of them. The third on one node gives a spare its turn.
  --max-restarts 10 --restart-window 6h --give-up-after 4 --on-nan rollback
  # No hang holds the allocation.
  --collective-timeout auto --progress-timeout auto --health-check-timeout 10m --init-timeout 30m
  # Save, and go back to the queue. Allow more time if a step and a save take longer than this.
  --stop-before 4m --shutdown-timeout 3m --requeue
  --max-log-size 100MB
)

# Slurm signals this shell too. If it ended, so would srun, and the log would lack the save.
trap : TERM USR1 USR2

# One Regroup a node. The nodes, their ranks, the endpoint and the job's id all come from Slurm.
srun --kill-on-bad-exit=0 regroup "${options[@]}" "$@" && exit
status=$?

# srun fails if a rank was ever killed for memory, or a node has left, even though the job recovered.
grep -qs '^{[^[]*"status":"succeeded"' ".regroup/slurm-$SLURM_JOB_ID.0/result.json" || exit "$status"
