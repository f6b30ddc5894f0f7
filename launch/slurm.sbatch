#!/usr/bin/env bash
# Starts one rank for each GPU of the job, however you ask for them. Arguments go to `lorafleet train`.
#   sbatch --gres=gpu:4 launch/slurm.sbatch CONFIG [--key value ...]
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-gpu=8 launch/slurm.sbatch CONFIG
# Ask for CPUs with --cpus-per-gpu: sbatch refuses --cpus-per-task beside the default below.
# Submit from lorafleet's folder, or with `lorafleet` on the PATH.
# Two minutes before its time limit the job saves and requeues itself, and then resumes from that checkpoint.
# Where node names do not resolve, export MASTER_ADDR as the first node's address.
# A job that asks for no GPUs requeues itself with two on each node, which delays its start by about two minutes.
# A line below cannot be that default: sbatch would combine it with a flag of another kind, not replace it.
#SBATCH --job-name=lorafleet
#SBATCH --cpus-per-gpu=2
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
PATH="$PATH:$SLURM_SUBMIT_DIR/.venv/bin"
STOPPED=75
DEFAULT_GPUS=2
job=$SLURM_JOB_ID
# In an array, that id can stand for all of its jobs.
if [ -n "${SLURM_ARRAY_JOB_ID-}" ]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# Name each node once for each of its GPUs. Nodes can have different counts, and only scontrol gives them, in lines like
#   Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:4(IDX:0-3)
details=$(scontrol --details show job "$job") || exit
hosts=()
while read -r nodes resources; do
  gpus=$(grep -oP '\bgpu:([^,]*:)?\K\d+(?=\(IDX)' <<<"$resources" | awk '{ sum += $1 } END { print sum + 0 }')
  for node in $(scontrol show hostnames "${nodes#Nodes=}"); do
    for _ in $(seq "$gpus"); do
      hosts+=("$node")
    done
  done
done < <(grep '^ *Nodes=' <<<"$details")
if [ -z "${hosts[*]-}" ]; then
  # Only a waiting job can be given GPUs. Requeueing sends SIGTERM, and the job waits until this script has ended.
  trap '' TERM
  request=(Gres="gpu:$DEFAULT_GPUS" MinCPUsNode=$((DEFAULT_GPUS * SLURM_CPUS_PER_GPU)))
  if ! grep -q 'TresPer.*gpu' <<<"$details" && scontrol requeue "$job" && scontrol update JobId="$job" "${request[@]}"; then
    echo "This job did not ask for GPUs. It is back in the queue, and will get $DEFAULT_GPUS on each node."
    exit
  fi
  echo "This job has no GPUs. Ask for them, as in: sbatch --nodes=2 --gpus-per-node=2 launch/slurm.sbatch CONFIG" >&2
  scancel "$job"  # in case it was requeued
  exit 2
fi

# The GPUs go to the step as a whole, so that each rank sees its neighbours', which NCCL needs.
# --gpu-bind=none is no substitute: in SLURM 22.05 it unsets CUDA_VISIBLE_DEVICES.
size=(--ntasks="${#hosts[@]}" --gpus="${#hosts[@]}" --cpus-per-task="$SLURM_CPUS_PER_GPU")
places=(--distribution=arbitrary --nodelist="$(tr ' ' , <<<"${hosts[*]}")")
# srun would take sbatch's flags from these variables, and they can contradict its own.
unset SLURM_CPUS_PER_GPU SLURM_GPUS_PER_{NODE,SOCKET,TASK} SLURM_NTASKS_PER_{NODE,GPU}
unset SLURM_GPU_BIND SLURM_TRES_BIND SLURM_TRES_PER_TASK

# --wait ends any rank that outlives the others. --kill-on-bad-exit would replace their status with its own.
srun "${size[@]}" "${places[@]}" --wait=20 lorafleet train "$@" &
step=$!
# SIGTERM means scancel or pre-emption. The ranks get it too and save; whether to requeue is then SLURM's business.
terminated=
trap 'terminated=1' TERM
trap 'kill -USR1 "$step"' USR1
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
if [ "$status" -eq "$STOPPED" ] && [ -z "$terminated" ]; then
  scontrol requeue "$job"
fi
exit "$status"
