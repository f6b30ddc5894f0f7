#!/usr/bin/env bash
# One task for each GPU. Arguments go to `lorafleet train`, and sbatch's own flags override the lines below.
#   sbatch launch/slurm.sbatch CONFIG [--key value ...]
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 launch/slurm.sbatch CONFIG
# Submit from lorafleet's folder, or with `lorafleet` on the PATH.
# Where node names do not resolve, export MASTER_ADDR as the first node's address.
#SBATCH --job-name=lorafleet
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=2
set -euo pipefail
PATH="$PATH:$SLURM_SUBMIT_DIR/.venv/bin"

exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" lorafleet train "$@"
