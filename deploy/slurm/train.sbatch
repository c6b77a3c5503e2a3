#!/bin/sh
# Two ranks on each of two nodes, watched with no service: sbatch deploy/slurm/train.sbatch SCRIPT [ARGUMENTS]
#SBATCH --nodes=2 --ntasks-per-node=2 --requeue --open-mode=append

MASTER_ADDR=$(hostname)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE="$SLURM_NTASKS"

# The inner shell only gives Slurm's numbers the names that torch reads.
srun stallwatch run --on-hang restart -- sh -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python "$@"' sh "$@"
