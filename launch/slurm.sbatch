#!/usr/bin/env bash
# One task for each GPU. Arguments go to `lorafleet train`, and sbatch's own flags override the lines below.
#   sbatch launch/slurm.sbatch CONFIG [--key value ...]
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 launch/slurm.sbatch CONFIG
# Submit from lorafleet's folder, or with `lorafleet` on the PATH.
# Two minutes before its time limit the job saves and requeues itself, and then goes on from that checkpoint.
# Where node names do not resolve, export MASTER_ADDR as the first node's address.
#SBATCH --job-name=lorafleet
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
PATH="$PATH:$SLURM_SUBMIT_DIR/.venv/bin"
STOPPED=75

# --wait ends any rank that outlives the others. --kill-on-bad-exit would replace their status with its own.
srun --wait=20 --cpus-per-task="$SLURM_CPUS_PER_TASK" lorafleet train "$@" &
step=$!
# SIGTERM means scancel or pre-emption. The ranks get it too and save; whether to requeue is then SLURM's business.
terminated=
trap 'terminated=1' TERM
trap 'kill -USR1 "$step"' USR1
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
if [ "$status" -eq "$STOPPED" ] && [ -z "$terminated" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
