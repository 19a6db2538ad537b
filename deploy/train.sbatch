#!/usr/bin/env bash
# sbatch --nodes=4 --gpus-per-node=8 deploy/train.sbatch train.py [ARGS...]
#
# Submit it from a folder that the nodes share: the run folder is made there, and a requeue resumes it.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append

# One Regroup a node. The nodes, their ranks, the endpoint and the job's id all come from Slurm.
srun regroup --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --max-restarts 3 "$@"
